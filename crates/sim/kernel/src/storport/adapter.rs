//! An adapter's states, the handlers that move it between them, and the miniport's calls.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use ribs_sim_base::Topic;
use ribs_wdk_abi::constants;

use super::{Address, LogicalUnit, abi::*, queue::Queue, request::Kind, require};
use crate::{
    Export, ImageId, Kernel,
    abi::*,
    io::{self, Device},
};

constants! {
    u8: SCSI_MAXIMUM_TARGETS_PER_BUS, SCSI_MAXIMUM_LOGICAL_UNITS, SCSI_DMA64_SYSTEM_SUPPORTED;
    u32: SP_UNINITIALIZED_VALUE, ScsiAdapterControlMax, ExtFunctionGetOriginalMdl,
        ExtFunctionGetDeviceObjects, STOR_STATUS_SUCCESS, STOR_STATUS_INVALID_PARAMETER;
}

pub(super) const EXPORTS: &[Export] = exports![
    StorPortExtendedFunction,
    StorPortNotification,
    StorPortPauseDevice,
    StorPortResumeDevice
];

const EXTENSION: &str = "miniport's device extension";
/// Microsoft documents some handlers as running at DIRQL, and makes no exception for virtual ones.
const DIRQL: u8 = DISPATCH_LEVEL + 3;

/// A registered miniport driver. Its required handlers are all there.
pub(super) struct Driver {
    pub object: io::Driver,
    pub data: HW_INITIALIZATION_DATA,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Stopped,
    /// In `HwStorInitialize`.
    Initializing,
    Running,
    /// Commands wait, as the adapter is about to stop or has no power.
    Paused,
    /// Commands fail.
    Gone,
}

pub(super) struct Adapter {
    pub name: String,
    pub driver: Rc<Driver>,
    pub functional: Device,
    physical: Device,
    pub lower: Device,
    pub extension: *mut u8,
    pub state: Cell<State>,
    pub configuration: Cell<PORT_CONFIGURATION_INFORMATION>,
    pub queue: Queue,
    pub units: RefCell<Vec<LogicalUnit>>,
    /// Whether a scan is running, and whether another is wanted.
    pub scanning: Cell<Option<bool>>,
    passive_routine: Cell<usize>,
    was_found: Cell<bool>,
}

impl Adapter {
    pub fn add(k: &Kernel, driver: Rc<Driver>, [functional, physical, lower]: [Device; 3]) {
        let mut adapters = k.storport.adapters.borrow_mut();
        let mut names = (0..).map(|index| format!("scsi{index}"));
        let name = names.find(|name| adapters.iter().all(|other| other.name != *name));
        let size = driver.data.DeviceExtensionSize.max(1) as usize;
        adapters.push(Rc::new(Self {
            name: name.expect("the names do not run out"),
            driver,
            functional,
            physical,
            lower,
            extension: k.allocate(EXTENSION, size, ImageId::KERNEL),
            state: Cell::new(State::Stopped),
            configuration: Cell::default(),
            queue: Queue::default(),
            units: RefCell::default(),
            scanning: Cell::new(None),
            passive_routine: Cell::new(0),
            was_found: Cell::new(false),
        }));
    }

    fn named(k: &Kernel, extension: *mut u8) -> Rc<Self> {
        let found =
            k.storport.adapters.borrow().iter().find(|it| it.extension == extension).cloned();
        found.unwrap_or_else(|| k.violation("the pointer is not to an adapter's device extension"))
    }

    /// Calls a handler that takes the extension and returns a BOOLEAN.
    pub fn ask(&self, k: &Kernel, what: &'static str, handler: usize, argument: usize) -> bool {
        io::call(k, what, handler, [self.extension.addr(), argument]) as u8 != 0
    }

    /// Says whether the adapter runs. Its extension keeps what an earlier start left there.
    pub fn start(self: &Rc<Self>, k: &Kernel) -> bool {
        if !self.find(k) {
            return false;
        }
        self.state.set(State::Initializing);
        let initialize = || self.ask(k, "HwStorInitialize", self.driver.data.HwInitialize, 0);
        let mut started = k.at_irql(DIRQL, initialize);
        self.state.set(State::Stopped);
        if let routine @ 1.. = self.passive_routine.take() {
            started = started && self.ask(k, "HwStorPassiveInitializeRoutine", routine, 0);
        }
        if started {
            self.check_controls(k);
            self.resume(k);
        }
        k.log(
            Topic::Pnp,
            format_args!("{}: {}", self.name, if started { "running" } else { "failed" }),
        );
        started
    }

    fn find(&self, k: &Kernel) -> bool {
        type Routine =
            unsafe extern "win64" fn(usize, usize, usize, usize, usize, usize, usize) -> u32;
        const KIND: &str = "port configuration";

        let data = &self.driver.data;
        let preset = PORT_CONFIGURATION_INFORMATION {
            Length: size_of::<PORT_CONFIGURATION_INFORMATION>() as u32,
            MaximumTransferLength: SP_UNINITIALIZED_VALUE,
            NumberOfPhysicalBreaks: 0x11,
            ScatterGather: 1,
            Master: 1,
            MapBuffers: data.MapBuffers,
            NeedPhysicalAddresses: 1,
            TaggedQueuing: 1,
            AutoRequestSense: 1,
            MultipleRequestPerLu: 1,
            MaximumNumberOfTargets: SCSI_MAXIMUM_TARGETS_PER_BUS,
            DeviceExtensionSize: data.DeviceExtensionSize,
            Dma64BitAddresses: SCSI_DMA64_SYSTEM_SUPPORTED,
            MaximumNumberOfLogicalUnits: SCSI_MAXIMUM_LOGICAL_UNITS,
            WmiDataProvider: 1,
            MaxNumberOfIO: 1000,
            MaxIOsPerLun: 255,
            InitialLunQueueDepth: 250,
            ..Default::default()
        };
        let (lent, mut again) =
            (k.allocate(KIND, size_of_val(&preset), ImageId::KERNEL).cast(), 0_u8);
        k.write(lent, preset);
        let [extension, configuration, again] =
            [self.extension.addr(), lent.addr(), (&raw mut again).addr()];
        let (physical, functional, lower) = (self.physical.0, self.functional.0, self.lower.0);
        // SAFETY: the address is not null, and a wild one stops the machine.
        let result = k.call("HwStorFindAdapter", data.HwFindAdapter, || unsafe {
            let routine = std::mem::transmute::<usize, Routine>(data.HwFindAdapter);
            routine(extension, physical, functional, lower, 0, configuration, again)
        });
        let it = k.read(lent);
        k.free(KIND, lent);
        if result != SP_RETURN_FOUND {
            return false;
        }
        let fixed = |it: &PORT_CONFIGURATION_INFORMATION| {
            let abilities = [it.NeedPhysicalAddresses, it.TaggedQueuing, it.AutoRequestSense];
            (it.Length, it.bus, it.ScatterGather, it.Master, abilities, it.WmiDataProvider)
        };
        require(k, it.VirtualDevice != 0, "HwStorFindAdapter did not set VirtualDevice");
        require(
            k,
            fixed(&it) == fixed(&preset),
            "HwStorFindAdapter changed what is Storport's to set",
        );
        let agree = (1..=it.MaxNumberOfIO.min(255)).contains(&it.MaxIOsPerLun)
            && (1..=it.MaxIOsPerLun).contains(&it.InitialLunQueueDepth);
        require(k, agree, "the limits on outstanding requests contradict each other");
        self.configuration.set(it);
        self.was_found.set(true);
        true
    }

    fn check_controls(&self, k: &Kernel) {
        const KIND: &str = "list of control types";
        let list = k.allocate(KIND, 4 + ScsiAdapterControlMax as usize, ImageId::KERNEL);
        k.write(list.cast(), ScsiAdapterControlMax);
        self.control(k, ScsiQuerySupportedControlTypes, list.addr());
        let has = |control: u32| k.read(list.wrapping_add(4 + control as usize)) != 0;
        let rule = "a miniport must support ScsiStopAdapter and ScsiRestartAdapter";
        require(k, has(ScsiStopAdapter) && has(ScsiRestartAdapter), rule);
        k.free(KIND, list);
    }

    fn control(&self, k: &Kernel, control: u32, parameters: usize) {
        let arguments = [self.extension.addr(), control as usize, parameters];
        let status =
            io::call(k, "HwStorAdapterControl", self.driver.data.HwAdapterControl, arguments);
        require(k, status == 0, "HwStorAdapterControl failed");
    }

    fn resume(self: &Rc<Self>, k: &Kernel) {
        self.state.set(State::Running);
        self.dispatch(k);
    }

    /// Stops the miniport of an adapter that is running. Only a surprise leaves requests with it.
    pub fn stop(self: &Rc<Self>, k: &Kernel, action: u32) {
        let was =
            self.state.replace(if action == StorStopDevice { State::Paused } else { State::Gone });
        self.dispatch(k);
        if matches!(was, State::Running | State::Paused) {
            if action != StorSurpriseRemoval {
                self.drain(k);
            }
            self.execute(k, Address::default(), Kind::Pnp(action));
            self.quiesce(k);
            k.log(Topic::Pnp, format_args!("{}: stopped", self.name));
        }
        if action == StorStopDevice {
            self.state.set(State::Stopped);
        }
    }

    fn quiesce(self: &Rc<Self>, k: &Kernel) {
        self.drain(k);
        self.execute(k, Address::default(), Kind::Flush);
        self.drain(k);
        k.at_irql(DIRQL, || self.control(k, ScsiStopAdapter, 0));
    }

    pub fn power_down(self: &Rc<Self>, k: &Kernel) {
        if self.state.get() == State::Running {
            self.state.set(State::Paused);
            self.quiesce(k);
        }
    }

    pub fn power_up(self: &Rc<Self>, k: &Kernel) {
        if self.state.get() == State::Paused {
            k.at_irql(DIRQL, || self.control(k, ScsiRestartAdapter, 0));
            self.resume(k);
        }
    }

    pub fn remove(self: &Rc<Self>, k: &Kernel) {
        self.stop(k, StorRemoveDevice);
        if self.was_found.get() {
            self.ask(k, "HwStorFreeAdapterResources", self.driver.data.HwFreeAdapterResources, 0);
        }
        k.storport.adapters.borrow_mut().retain(|other| !Rc::ptr_eq(other, self));
        k.free(EXTENSION, self.extension);
    }
}

fn StorPortPauseDevice(
    k: &Kernel,
    extension: *mut u8,
    path: u8,
    target: u8,
    lun: u8,
    seconds: u32,
) -> u8 {
    let (adapter, time) = (Adapter::named(k, extension), Duration::from_secs(seconds.into()));
    if path == 0 {
        adapter.pause(k, Address { target, lun }, time);
    }
    (path == 0).into()
}

fn StorPortResumeDevice(k: &Kernel, extension: *mut u8, path: u8, target: u8, lun: u8) -> u8 {
    StorPortPauseDevice(k, extension, path, target, lun, 0)
}

/// Of the variable arguments, no notification here takes more than two.
fn StorPortNotification(k: &Kernel, kind: u32, extension: *mut u8, first: usize, second: usize) {
    let adapter = Adapter::named(k, extension);
    if kind == RequestComplete {
        adapter.complete(k, first as *mut SCSI_REQUEST_BLOCK);
    } else if kind == BusChangeDetected {
        adapter.scan(k);
    } else if kind == EnablePassiveInitialization {
        let rule = "passive initialization can be enabled only in HwStorInitialize";
        require(k, adapter.state.get() == State::Initializing, rule);
        adapter.passive_routine.set(first);
        k.write(second as *mut i32, 1);
    } else {
        k.violation(format_args!("Storport's notification {kind:#x} is not simulated"));
    }
}

/// Of the variable arguments, no function here takes more than three.
fn StorPortExtendedFunction(
    k: &Kernel,
    function: u32,
    extension: *mut u8,
    first: usize,
    second: usize,
    third: usize,
) -> u32 {
    let adapter = Adapter::named(k, extension);
    if function == ExtFunctionGetOriginalMdl {
        let mdl = adapter.mdl(k, first as *mut SCSI_REQUEST_BLOCK);
        k.write(second as *mut *mut MDL, mdl);
        if mdl.is_null() {
            return STOR_STATUS_INVALID_PARAMETER;
        }
    } else if function == ExtFunctionGetDeviceObjects {
        let objects = [adapter.functional, adapter.physical, adapter.lower];
        for (place, object) in [first, second, third].into_iter().zip(objects) {
            k.write(place as *mut Device, object);
        }
    } else {
        k.violation(format_args!("Storport's extended function {function:#x} is not simulated"));
    }
    STOR_STATUS_SUCCESS
}
