//! The performance management agent (16.1).

use ribs_wire::{
    mad::{AttributeId, BASE_VERSION, Class, ClassPortInfo, MadStatus, Method},
    perf::{PerfMad, PortCounters},
};

use super::Agent;

/// Clears each counter, in the order of the bits of `CounterSelect`.
const CLEAR: [fn(&mut PortCounters); 16] = [
    |counters| counters.set_symbol_errors(0),
    |counters| counters.set_link_error_recoveries(0),
    |counters| counters.set_link_downed(0),
    |counters| counters.set_rcv_errors(0),
    |counters| counters.set_rcv_remote_physical_errors(0),
    |counters| counters.set_rcv_switch_relay_errors(0),
    |counters| counters.set_xmit_discards(0),
    |counters| counters.set_xmit_constraint_errors(0),
    |counters| counters.set_rcv_constraint_errors(0),
    |counters| counters.set_local_link_integrity_errors(0),
    |counters| counters.set_excessive_buffer_overruns(0),
    |counters| counters.set_vl15_dropped(0),
    |counters| counters.set_xmit_data(0),
    |counters| counters.set_rcv_data(0),
    |counters| counters.set_xmit_packets(0),
    |counters| counters.set_rcv_packets(0),
];

/// Applies a `Set`, and for either method leaves the attribute's value in `mad`.
pub fn process(agent: &mut Agent, mad: &mut PerfMad) -> Result<(), MadStatus> {
    match (mad.header.attribute_id(), mad.header.method()) {
        (AttributeId::CLASS_PORT_INFO, Method::GET) => mad.set_attribute(
            &ClassPortInfo::ZERO
                .with_base_version(BASE_VERSION)
                .with_class_version(Class::PERF.version())
                .with_resp_time_value(18),
        ),
        (AttributeId::PORT_COUNTERS, method) => {
            let request: PortCounters = mad.attribute();
            let (number, selected) = (request.port_select(), request.counter_select());
            let counters = &mut agent.port_mut(number).ok_or(MadStatus::INVALID_FIELD)?.counters;
            for (bit, clear) in CLEAR.iter().enumerate() {
                if method == Method::SET && selected >> bit & 1 != 0 {
                    clear(counters);
                }
            }
            mad.set_attribute(&counters.with_port_select(number).with_counter_select(selected));
        }
        _ => return Err(MadStatus::UNSUPPORTED_ATTRIBUTE),
    }
    Ok(())
}
