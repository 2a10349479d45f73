//! An adapter's states, and the handlers that move it between them.

use std::{
    cell::{Cell, RefCell},
    ptr,
    rc::Rc,
    time::Duration,
};

use ribs_sim_base::Topic;
use ribs_wdk_abi::constants;

use super::{
    abi::*,
    attributes::Attributes,
    broken, lend, oid,
    power::Supply,
    receive::Receives,
    require,
    send::{self, Sends},
};
use crate::{
    Export, Kernel,
    abi::NTSTATUS,
    io::{self, Device, Irp},
};

constants! {
    u32: NdisDevicePnPEventPowerProfileChanged, NdisPowerProfileAcOnLine,
        NdisPortControlStateUncontrolled, NdisPortAuthorized, OID_GEN_MINIPORT_RESTART_ATTRIBUTES,
        NDIS_PAUSE_MINIPORT_DEVICE_REMOVE, NdisHaltDeviceInitializationFailed;
    pub(super) u32: NDIS_PAUSE_NDIS_INTERNAL;
}

pub(super) const EXPORTS: &[Export] = exports![NdisMPauseComplete, NdisMRestartComplete];

/// What Driver Verifier's rule NdisFilterTimedPauseComplete allows a filter's pause.
const COMPLETION_LIMIT: Duration = Duration::from_secs(10);

/// A registered miniport driver. Its required handlers are all there.
pub(super) struct Driver {
    pub handle: NDIS_HANDLE,
    pub object: io::Driver,
    pub context: NDIS_HANDLE,
    pub handlers: NDIS_MINIPORT_DRIVER_CHARACTERISTICS,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Halted,
    Initializing,
    Paused,
    Restarting,
    Running,
    Pausing,
    Halting,
}

/// The device objects under and of an adapter.
#[derive(Clone, Copy)]
pub(super) struct Stack {
    pub physical: Device,
    pub lower: Device,
    pub functional: Device,
}

pub(super) struct Miniport {
    pub name: String,
    pub driver: Rc<Driver>,
    pub stack: Stack,
    pub state: Cell<State>,
    pub supply: Cell<Supply>,
    /// From its device's start to its stop or removal.
    pub started: Cell<bool>,
    /// It did not come back from sleep.
    pub failed: Cell<bool>,
    /// The seed decides at each sleep, unless this does.
    pub halts_on_suspend: Cell<Option<bool>>,
    /// A pending removal or stop has paused it.
    pub paused_by_query: Cell<bool>,
    /// Changes of the MTU that protocols have yet to hear of.
    pub mtu_changes: Cell<usize>,
    pub attributes: RefCell<Attributes>,
    pub sends: Sends,
    pub receives: Receives,
    pub requests: oid::Requests,
    /// The status of a pending pause or restart, once the driver has given it.
    outcome: Cell<Option<NDIS_STATUS>>,
    /// Calls of its handlers that are under way.
    calls: Cell<usize>,
    /// NDIS does one PnP or power operation at a time.
    busy: Cell<bool>,
}

impl Miniport {
    pub fn add(k: &Kernel, driver: Rc<Driver>, stack: Stack) -> Rc<Self> {
        let mut miniports = k.ndis.miniports.borrow_mut();
        let mut names = (0..).map(|index| format!("ib{index}"));
        let name = names.find(|name| miniports.iter().all(|other| other.name != *name));
        let miniport = Rc::new(Self {
            name: name.expect("the names do not run out"),
            driver,
            stack,
            state: Cell::new(State::Halted),
            supply: Cell::new(Supply::On),
            started: Cell::new(false),
            failed: Cell::new(false),
            halts_on_suspend: Cell::new(None),
            paused_by_query: Cell::new(false),
            mtu_changes: Cell::new(0),
            attributes: RefCell::default(),
            sends: Sends::default(),
            receives: Receives::default(),
            requests: oid::Requests::default(),
            outcome: Cell::new(None),
            calls: Cell::new(0),
            busy: Cell::new(false),
        });
        miniports.push(miniport.clone());
        miniport
    }

    /// The adapter that a driver names, which it may do from initialization until halt.
    pub fn named(k: &Kernel, handle: NDIS_HANDLE) -> Rc<Self> {
        let miniports = k.ndis.miniports.borrow().clone();
        match miniports.into_iter().find(|miniport| miniport.handle() == handle) {
            Some(miniport) if miniport.state.get() != State::Halted => miniport,
            _ => broken(k, "the handle is not that of an initialized adapter"),
        }
    }

    pub fn of(k: &Kernel, device: Device) -> Rc<Self> {
        let miniports = k.ndis.miniports.borrow();
        let found = miniports.iter().find(|miniport| miniport.stack.functional == device);
        found.expect("NDIS made every device of a miniport driver").clone()
    }

    /// Opaque to the driver, so it points at nothing.
    pub fn handle(&self) -> NDIS_HANDLE {
        !self.stack.functional.0
    }

    /// Whether it is past initialization and short of halting.
    pub fn is_up(&self) -> bool {
        !matches!(self.state.get(), State::Halted | State::Initializing | State::Halting)
    }

    pub fn takes_requests(&self) -> bool {
        self.is_up() && self.supply.get() == Supply::On
    }

    /// Has the drivers below handle `irp`, and takes it back with their status.
    pub fn forward(&self, k: &Kernel, irp: Irp) -> NTSTATUS {
        io::IoForwardIrpSynchronously(k, self.stack.lower, irp);
        irp.read(k).IoStatus.Status
    }

    /// Calls one of the driver's handlers, with the adapter's context before the `arguments`.
    pub fn call(
        &self,
        k: &Kernel,
        what: &'static str,
        handler: usize,
        arguments: &[usize],
    ) -> NDIS_STATUS {
        let context = self.attributes.borrow().context.expect("checked at initialization");
        let [a, b, c] = [0, 1, 2].map(|index| arguments.get(index).copied().unwrap_or(0));
        self.calls.update(|calls| calls + 1);
        let status = io::call(k, what, handler, [context, a, b, c]);
        self.calls.update(|calls| calls - 1);
        status
    }

    pub fn exclusively<R>(&self, k: &Kernel, operation: impl FnOnce() -> R) -> R {
        k.wait_until("another NDIS operation", None, || !self.busy.replace(true));
        let result = operation();
        self.busy.set(false);
        result
    }

    /// Takes a halted adapter to Running, as when a protocol binds to it.
    pub fn start(&self, k: &Kernel) -> NDIS_STATUS {
        self.supply.set(Supply::On);
        self.requests.forget_settings();
        let mut status = self.initialize(k);
        if status == NDIS_STATUS_SUCCESS {
            oid::bind(k, self);
            status = self.restart(k);
        }
        if status != NDIS_STATUS_SUCCESS {
            self.halt(k, NdisHaltDeviceInitializationFailed);
        }
        status
    }

    pub fn initialize(&self, k: &Kernel) -> NDIS_STATUS {
        self.state.set(State::Initializing);
        self.attributes.take();
        let port = NDIS_PORT_AUTHENTICATION_PARAMETERS {
            Header: header!(
                NDIS_OBJECT_TYPE_DEFAULT,
                NDIS_PORT_AUTHENTICATION_PARAMETERS_REVISION_1,
                NDIS_SIZEOF_PORT_AUTHENTICATION_PARAMETERS_REVISION_1
            ),
            SendControlState: NdisPortControlStateUncontrolled,
            RcvControlState: NdisPortControlStateUncontrolled,
            SendAuthorizationState: NdisPortAuthorized,
            RcvAuthorizationState: NdisPortAuthorized,
        };
        let status = lend(k, port, |DefaultPortAuthStates| {
            let parameters = NDIS_MINIPORT_INIT_PARAMETERS {
                Header: header!(
                    NDIS_OBJECT_TYPE_MINIPORT_INIT_PARAMETERS,
                    NDIS_MINIPORT_INIT_PARAMETERS_REVISION_1,
                    NDIS_SIZEOF_MINIPORT_INIT_PARAMETER_REVISION_1
                ),
                DefaultPortAuthStates,
                ..Default::default()
            };
            lend(k, parameters, |parameters| {
                let Driver { context, handlers, .. } = *self.driver;
                let arguments = [self.handle(), context, parameters.addr()];
                io::call(k, "MiniportInitializeEx", handlers.InitializeHandlerEx, arguments)
            })
        });
        require(k, status != NDIS_STATUS_PENDING, "MiniportInitializeEx pended");
        if status == NDIS_STATUS_SUCCESS {
            let described = self.attributes.borrow().general.is_some();
            require(k, described, "MiniportInitializeEx succeeded without general attributes");
            self.state.set(State::Paused);
            k.log(Topic::Network, format_args!("{}: {}", self.name, self.attributes.borrow()));
            self.notify_of_power_source(k);
        } else {
            self.halted(k, "a failed MiniportInitializeEx");
            k.log(
                Topic::Network,
                format_args!("{}: initialization failed, {status:#x}", self.name),
            );
        }
        status
    }

    /// Does nothing unless the adapter is paused and has power.
    pub fn restart(&self, k: &Kernel) -> NDIS_STATUS {
        if self.state.get() != State::Paused || self.supply.get() != Supply::On {
            return NDIS_STATUS_SUCCESS;
        }
        self.state.set(State::Restarting);
        let attributes = RestartAttributes {
            Next: 0,
            Oid: OID_GEN_MINIPORT_RESTART_ATTRIBUTES,
            DataLength: size_of::<NDIS_RESTART_GENERAL_ATTRIBUTES>() as u32,
            Data: self.attributes.borrow().for_restart(),
        };
        let status = lend(k, attributes, |attributes| {
            let Header = header!(
                NDIS_OBJECT_TYPE_DEFAULT,
                NDIS_MINIPORT_RESTART_PARAMETERS_REVISION_1,
                NDIS_SIZEOF_MINIPORT_RESTART_PARAMETERS_REVISION_1
            );
            let RestartAttributes = if k.random(0..4) == 0 { ptr::null_mut() } else { attributes };
            let parameters =
                NDIS_MINIPORT_RESTART_PARAMETERS { Header, RestartAttributes, Flags: 0 };
            let handler = self.driver.handlers.RestartHandler;
            let status = self.change_state(k, "MiniportRestart", handler, parameters);
            self.attributes.borrow_mut().mtu = k.read(attributes).Data.MtuSize;
            status
        });
        self.state.set(if status == NDIS_STATUS_SUCCESS { State::Running } else { State::Paused });
        status
    }

    /// Calls a handler that may pend, and gives its final status.
    fn change_state<P>(
        &self,
        k: &Kernel,
        what: &'static str,
        handler: usize,
        parameters: P,
    ) -> NDIS_STATUS {
        let (limit, start) = (COMPLETION_LIMIT, k.now());
        let status = lend(k, parameters, |parameters| {
            let status = self.call(k, what, handler, &[parameters.addr()]);
            if status == NDIS_STATUS_PENDING {
                let left = limit.saturating_sub(k.now() - start);
                k.wait_until("a miniport", Some(left), || self.outcome.get().is_some());
            }
            status
        });
        match (status, self.outcome.take()) {
            (NDIS_STATUS_PENDING, Some(status)) => status,
            (NDIS_STATUS_PENDING, None) => broken(k, format!("{what} took more than {limit:?}")),
            (status, None) => status,
            (_, Some(_)) => broken(k, format!("{what} was completed although it did not pend")),
        }
    }

    /// Does nothing unless the adapter is running.
    pub fn pause(&self, k: &Kernel, PauseReason: u32) {
        if self.state.get() != State::Running {
            return;
        }
        self.state.set(State::Pausing);
        let Header = header!(
            NDIS_OBJECT_TYPE_DEFAULT,
            NDIS_MINIPORT_PAUSE_PARAMETERS_REVISION_1,
            NDIS_SIZEOF_MINIPORT_PAUSE_PARAMETERS_REVISION_1
        );
        let parameters = NDIS_MINIPORT_PAUSE_PARAMETERS { Header, Flags: 0, PauseReason };
        if k.random(0..2) == 0 {
            oid::query_statistics_meanwhile(k, Self::of(k, self.stack.functional));
        }
        let handler = self.driver.handlers.PauseHandler;
        let status = self.change_state(k, "MiniportPause", handler, parameters);
        require(k, status == NDIS_STATUS_SUCCESS, "MiniportPause failed");
        if self.state.get() == State::Pausing {
            self.paused(k);
        }
    }

    fn paused(&self, k: &Kernel) {
        require(k, self.sends.accepted() == 0, "a pause ended with sends outstanding");
        require(k, self.receives.lent() == 0, "a pause ended with receives outstanding");
        self.state.set(State::Paused);
    }

    /// Pauses the adapter as its protocols leave: they return what they hold, and may cancel sends.
    pub fn wind_down(&self, k: &Kernel, reason: u32) {
        self.receives.release(k, self);
        send::cancel_any_meanwhile(k, Self::of(k, self.stack.functional));
        self.pause(k, reason);
    }

    /// Pauses and halts the adapter, unless it is halted.
    pub fn halt(&self, k: &Kernel, action: u32) {
        if self.state.get() == State::Halted {
            return;
        }
        self.wind_down(k, NDIS_PAUSE_MINIPORT_DEVICE_REMOVE);
        self.state.set(State::Halting);
        let is_idle = || self.calls.get() == 0 && self.requests.is_idle();
        k.wait_until("a miniport's handlers", None, is_idle);
        self.call(k, "MiniportHaltEx", self.driver.handlers.HaltHandlerEx, &[action as usize]);
        self.halted(k, "MiniportHaltEx");
        k.log(Topic::Network, format_args!("{}: halted", self.name));
    }

    fn halted(&self, k: &Kernel, by: &str) {
        self.state.set(State::Halted);
        let holdings = k.ndis.holdings.borrow();
        if let Some((&address, (kind, _))) = holdings.iter().find(|(_, it)| it.1 == self.handle()) {
            k.cite_allocation(address);
            broken(k, format!("{by} left its {kind} behind"));
        }
    }

    /// Follows initialization, and each return to D0.
    pub fn notify_of_power_source(&self, k: &Kernel) {
        lend(k, NdisPowerProfileAcOnLine, |profile| {
            self.notify(k, NdisDevicePnPEventPowerProfileChanged, Some(profile));
        });
    }

    pub fn notify(&self, k: &Kernel, DevicePnPEvent: u32, information: Option<*mut u32>) {
        let event = NET_DEVICE_PNP_EVENT {
            Header: header!(
                NDIS_OBJECT_TYPE_DEFAULT,
                NET_DEVICE_PNP_EVENT_REVISION_1,
                NDIS_SIZEOF_NET_DEVICE_PNP_EVENT_REVISION_1
            ),
            DevicePnPEvent,
            InformationBuffer: information.unwrap_or_default(),
            InformationBufferLength: information.map_or(0, |_| 4),
            ..Default::default()
        };
        lend(k, event, |event| {
            self.call(
                k,
                "MiniportDevicePnPEventNotify",
                self.driver.handlers.DevicePnPEventNotifyHandler,
                &[event.addr()],
            );
        });
    }
}

fn NdisMPauseComplete(k: &Kernel, handle: NDIS_HANDLE) {
    let miniport = Miniport::named(k, handle);
    require(k, miniport.state.get() == State::Pausing, "no pause is there to complete");
    miniport.paused(k);
    miniport.outcome.set(Some(NDIS_STATUS_SUCCESS));
}

fn NdisMRestartComplete(k: &Kernel, handle: NDIS_HANDLE, status: NDIS_STATUS) {
    let miniport = Miniport::named(k, handle);
    let pending = miniport.state.get() == State::Restarting;
    let first = miniport.outcome.replace(Some(status)).is_none();
    require(k, pending && first, "no restart is there to complete");
}
