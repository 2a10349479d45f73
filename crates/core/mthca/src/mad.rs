//! The firmware's management agents.

use ibbus::{Status, verbs::Completion};
use ribs_infinihost::cmd::{self, MadIfc, MadIfcFlags, MadIfcModifier, Opcode};
use ribs_wire::{
    mad::{AttributeId, Class, Mad, MadHeader, Method},
    smp::{NodeInfo, PortInfo, Smp},
};

use crate::{Error, Platform, Result, cmd::Command, require, transaction::Transaction};

/// Mellanox's own classes.
const VENDOR_CLASSES: [Class; 2] = [Class(0x09), Class(0x0a)];
/// Subnet management attributes from here on are vendors' own.
const FIRST_VENDOR_ATTRIBUTE: AttributeId = AttributeId(0xff00);

/// Whether the firmware has an agent for a request.
fn has_agent(header: &MadHeader) -> bool {
    let (class, method, attribute) = (header.class(), header.method(), header.attribute_id());
    let get_or_set = matches!(method, Method::GET | Method::SET);
    if class.is_subnet_management() {
        (get_or_set || method == Method::TRAP_REPRESS)
            && attribute != AttributeId::SM_INFO
            && attribute < FIRST_VENDOR_ATTRIBUTE
    } else {
        get_or_set && (class == Class::PERF || VENDOR_CLASSES.contains(&class))
    }
}

/// The port and its rate in Mb/s, if `response`, from the agent of `port`, gives them.
pub fn port_rate(port: u16, response: &Mad) -> Option<(u16, u32)> {
    let header = &response.header;
    let describes_port = header.class().is_subnet_management()
        && header.attribute_id() == AttributeId::PORT_INFO
        && header.status().0 == 0;
    let smp: &Smp = Some(response).filter(|_| describes_port)?.as_ref();
    let port = match header.attribute_modifier() as u8 {
        0 => port,
        named => named.into(),
    };
    Some((port, smp.attribute::<PortInfo>().rate()?.mbps()?))
}

impl<P: Platform> Transaction<'_, P> {
    /// As [`ibbus::lower::HcaRegistration::process_mad`] describes it.
    pub fn process_mad(
        &mut self,
        port: u16,
        received: Option<&Completion>,
        request: &Mad,
    ) -> Result<Mad> {
        require(self.resources.limits.has_port(port))?;
        if !has_agent(&request.header) {
            return Err(Status::UNSUPPORTED.into());
        }
        let mut input = MadIfc::ZERO.with_mad(zerocopy::transmute!(*request));
        let mut modifier = MadIfcModifier::ZERO.with_port(port as u8);
        let mut flags = MadIfcFlags::IGNORE_M_KEY | MadIfcFlags::IGNORE_B_KEY;
        if let Some(received) = received {
            flags = MadIfcFlags::HAS_SOURCE;
            modifier.set_slid(received.slid);
            input.set_local_qpn(received.qpn);
            input.set_remote_qpn(received.source_qpn);
            input.set_sl(received.sl);
            input.set_path_bits(received.path_bits);
            input.set_rlid(received.slid);
            input.set_pkey_index(received.pkey_index);
        }
        let command = Command::new(Opcode::MAD_IFC, modifier.value()).op_modifier(flags.bits());
        match self.send(command.with_output(), &input.0) {
            Ok(_) if request.header.method() != Method::TRAP_REPRESS => {}
            Ok(_) | Err(Error::Refused { status: cmd::Status::BAD_PACKET, .. }) => {
                return Err(Status::NOT_FOUND.into());
            }
            Err(error) => return Err(error),
        }
        let mut response: Mad = self.resources.commands.output()?;
        if request.header.class() == Class::SUBN_DIRECTED {
            // The firmware knows nothing of directed routes.
            response.header.set_returning(true);
        }
        Ok(response)
    }

    #[inline(never)]
    pub fn node_guid(&mut self) -> Result<u64> {
        let response = self.process_mad(1, None, Smp::get::<NodeInfo>(0).as_ref())?;
        Ok(Smp::from(response).attribute::<NodeInfo>().node_guid().0)
    }
}
