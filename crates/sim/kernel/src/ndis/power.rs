//! NDIS as the power policy owner of a miniport's device.

use std::{cell::Cell, ptr, time::Duration};

use ribs_sim_base::Topic;
use ribs_wdk_abi::constants;

use super::{
    abi::*,
    miniport::{Miniport, State},
    oid,
};
use crate::{
    Kernel,
    abi::*,
    io::{self, Device, Irp, abi::*},
    pnp::Node,
};

constants! {
    u32: NDIS_MINIPORT_ATTRIBUTES_NO_HALT_ON_SUSPEND, NDIS_PAUSE_LOW_POWER, NdisDeviceStateD0,
        NdisDeviceStateD3, NdisHaltDevicePoweredDown, NdisShutdownPowerOff;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Supply {
    On,
    /// Halted, or paused and told of it. It gets no requests.
    Asleep {
        was_running: bool,
    },
    /// The machine is shutting down, and the adapter gets no more requests.
    Off,
}

/// Set-power requests are pended, and handled on a thread.
pub(super) fn ndisPowerDispatch(k: &Kernel, device: Device, irp: Irp) -> NTSTATUS {
    let miniport = Miniport::of(k, device);
    if irp.current(k).MinorFunction != IRP_MN_SET_POWER || !miniport.started.get() {
        return irp.pass_down(k, miniport.stack.lower);
    }
    irp.mark_pending(k);
    k.spawn("NDIS power", move |k| {
        let power: Power = irp.parameters(k);
        let set = if power.Type == DevicePowerState { set_device_power } else { set_system_power };
        let status = set(k, &miniport, irp, power.State);
        irp.complete(k, status);
    });
    STATUS_PENDING
}

fn set_system_power(k: &Kernel, miniport: &Miniport, irp: Irp, state: u32) -> NTSTATUS {
    fn ndisDevicePowerSet(k: &Kernel, _: Device, _minor: u8, _state: u32, is_done: *mut u8) {
        k.write(is_done, 1);
    }
    if state == PowerSystemShutdown {
        miniport.exclusively(k, || shut_down(k, miniport));
        return miniport.forward(k, irp);
    }
    let status = miniport.forward(k, irp);
    let target = if state == PowerSystemWorking { PowerDeviceD0 } else { PowerDeviceD3 };
    let is_done = Cell::new(0u8);
    let (callback, context) = (entry_point!(ndisDevicePowerSet: 0..=2), is_done.as_ptr().addr());
    let (device, none) = (miniport.stack.physical, ptr::null_mut());
    // Only a want of memory refuses it, and that passes.
    while io::PoRequestPowerIrp(k, device, IRP_MN_SET_POWER, target, callback, context, none) < 0 {
        k.sleep(Duration::from_millis(10));
    }
    k.wait_until("a device power IRP", None, || is_done.get() != 0);
    status
}

fn set_device_power(k: &Kernel, miniport: &Miniport, irp: Irp, state: u32) -> NTSTATUS {
    let report = || io::PoSetPowerState(k, miniport.stack.functional, DevicePowerState, state);
    if state != PowerDeviceD0 {
        miniport.exclusively(k, || suspend(k, miniport));
        report();
        return miniport.forward(k, irp);
    }
    let status = miniport.forward(k, irp);
    report();
    if status < 0 || miniport.exclusively(k, || resume(k, miniport)) != NDIS_STATUS_SUCCESS {
        miniport.failed.set(true);
        Node::of(k, miniport.stack.physical).invalidate_state(k);
    }
    status
}

/// Windows halts an adapter if its bus or its user is against power management, which a miniport
/// cannot know.
fn suspend(k: &Kernel, miniport: &Miniport) {
    if !miniport.takes_requests() {
        return;
    }
    let asleep = Supply::Asleep { was_running: miniport.state.get() == State::Running };
    let flags = miniport.attributes.borrow().flags;
    let halts = flags & NDIS_MINIPORT_ATTRIBUTES_NO_HALT_ON_SUSPEND == 0
        && miniport.halts_on_suspend.get().unwrap_or_else(|| k.random(0..2) == 0);
    miniport.wind_down(k, NDIS_PAUSE_LOW_POWER);
    if halts {
        miniport.halt(k, NdisHaltDevicePoweredDown);
    } else {
        oid::set_power(k, miniport, NdisDeviceStateD3, asleep);
        k.log(Topic::Network, format_args!("{}: in D3", miniport.name));
    }
    miniport.supply.set(asleep);
}

fn resume(k: &Kernel, miniport: &Miniport) -> NDIS_STATUS {
    let Supply::Asleep { was_running } = miniport.supply.get() else { return NDIS_STATUS_SUCCESS };
    if miniport.state.get() == State::Halted {
        miniport.supply.set(Supply::On);
        let status = miniport.initialize(k);
        if status != NDIS_STATUS_SUCCESS {
            return status;
        }
    } else {
        oid::set_power(k, miniport, NdisDeviceStateD0, Supply::On);
        miniport.notify_of_power_source(k);
        k.log(Topic::Network, format_args!("{}: in D0", miniport.name));
    }
    oid::restore(k, miniport);
    if was_running { miniport.restart(k) } else { NDIS_STATUS_SUCCESS }
}

/// There is no pause first, and requests that are under way go on.
fn shut_down(k: &Kernel, miniport: &Miniport) {
    if miniport.supply.replace(Supply::Off) != Supply::Off && miniport.is_up() {
        let handler = miniport.driver.handlers.ShutdownHandlerEx;
        miniport.call(k, "MiniportShutdownEx", handler, &[NdisShutdownPowerOff as usize]);
        k.log(Topic::Network, format_args!("{}: shut down", miniport.name));
    }
}
