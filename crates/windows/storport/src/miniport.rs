//! The miniport's entry points.

#![expect(unsafe_code, reason = "Storport calls these")]

use alloc::boxed::Box;
use core::{
    ffi::c_void,
    ptr::{NonNull, null_mut},
    sync::atomic::{AtomicPtr, Ordering},
};

use ribs_wdm::{DeviceObject, DriverObject, NtStatus, Passive, Result, boxed, error};

use crate::{
    Function, Srb, SrbStatus,
    sys::{self, Extension},
};

ribs_wdk_abi::constants! {
    u8: STOR_MAP_NO_BUFFERS, SCSI_DMA64_MINIPORT_FULL64BIT_SUPPORTED, SCSI_MAXIMUM_LUNS_PER_TARGET;
    u32: STOR_FEATURE_VIRTUAL_MINIPORT, SRB_TYPE_FLAG_SCSI_REQUEST_BLOCK, ADDRESS_TYPE_FLAG_BTL8,
        StorSynchronizeFullDuplex, SP_RETURN_FOUND, PAGE_SIZE, EnablePassiveInitialization,
        BusChangeDetected, ExtFunctionGetDeviceObjects, STOR_STATUS_SUCCESS,
        ScsiQuerySupportedControlTypes, ScsiStopAdapter, ScsiRestartAdapter,
        ScsiAdapterControlSuccess;
    i32: Internal, STATUS_NO_SUCH_DEVICE;
}

/// What an adapter with one bus takes.
pub struct Limits {
    pub targets: u8,
    /// The bytes in one request.
    pub transfer: u32,
    /// The requests that it is given at once.
    pub requests: u32,
    /// Those of them that are for one logical unit.
    pub requests_per_unit: u8,
}

/// One adapter. It is dropped, at `PASSIVE_LEVEL`, when the device is removed.
///
/// It hears nothing of power: Storport sees to it that no request is outstanding during sleep.
pub trait Miniport: Sync + Sized + 'static {
    const LIMITS: Limits;

    /// `stopped` is the adapter from before a stop of the device. Its logical units have outlived
    /// it, and requests for them may be waiting.
    fn start(
        passive: &Passive,
        adapter: Adapter,
        pdo: DeviceObject,
        stopped: Option<Box<Self>>,
    ) -> Result<Self>;

    /// On any number of processors at once. The request has to reach [`Srb::complete`].
    fn start_io(&self, srb: Srb);

    /// Completes every request before it returns, and says whether it could.
    fn reset_bus(&self) -> bool;
}

/// Storport's side of an adapter. It may be used until [`Function::StopAdapter`] has been
/// completed, or the miniport dropped.
#[derive(Clone, Copy)]
pub struct Adapter(pub(crate) Extension);

// SAFETY: Storport may be called on any thread.
unsafe impl Send for Adapter {}
// SAFETY: as for `Send`.
unsafe impl Sync for Adapter {}

impl Adapter {
    /// Has Storport look for logical units again.
    pub fn bus_changed(self) {
        // SAFETY: the extension is Storport's, and this notification takes the bus's number.
        unsafe { sys::StorPortNotification(BusChangeDetected, self.0, 0_u32) };
    }

    /// Has Storport keep a logical unit's requests for so long, and says whether it will.
    pub fn pause(self, target: u8, lun: u8, seconds: u32) -> bool {
        // SAFETY: the extension is Storport's.
        unsafe { sys::StorPortPauseDevice(self.0, 0, target, lun, seconds) != 0 }
    }

    /// Ends a [pause](Self::pause) early. If that fails, the pause runs its time.
    pub fn resume(self, target: u8, lun: u8) {
        // SAFETY: the extension is Storport's.
        unsafe { sys::StorPortResumeDevice(self.0, 0, target, lun) };
    }

    fn pdo(self) -> Result<DeviceObject> {
        let [mut functional, mut physical, mut lower] = [null_mut::<c_void>(); 3];
        // SAFETY: this function fills in three device objects, which outlive the adapter.
        unsafe {
            let objects = (&raw mut functional, &raw mut physical, &raw mut lower);
            let code = ExtFunctionGetDeviceObjects;
            let status =
                sys::StorPortExtendedFunction(code, self.0, objects.0, objects.1, objects.2);
            let found = status == STOR_STATUS_SUCCESS;
            found.then(|| DeviceObject::from_raw(physical)).ok_or(NtStatus(STATUS_NO_SUCH_DEVICE))
        }
    }
}

/// Hands the driver object over to Storport; the body of a miniport's `DriverEntry`.
pub fn register<M: Miniport>(_: &Passive, driver: &DriverObject) -> Result {
    let mut data = sys::HW_INITIALIZATION_DATA {
        HwInitializationDataSize: size_of::<sys::HW_INITIALIZATION_DATA>() as u32,
        AdapterInterfaceType: Internal,
        HwInitialize: Some(initialize::<M>),
        HwStartIo: Some(start_io::<M>),
        HwFindAdapter: Some(find_adapter::<M>),
        HwResetBus: Some(reset_bus::<M>),
        DeviceExtensionSize: size_of::<AtomicPtr<M>>() as u32,
        MapBuffers: STOR_MAP_NO_BUFFERS,
        NeedPhysicalAddresses: 1,
        TaggedQueuing: 1,
        AutoRequestSense: 1,
        MultipleRequestPerLu: 1,
        HwAdapterControl: Some(adapter_control),
        HwFreeAdapterResources: Some(free::<M>),
        FeatureSupport: STOR_FEATURE_VIRTUAL_MINIPORT,
        SrbTypeFlags: SRB_TYPE_FLAG_SCSI_REQUEST_BLOCK,
        AddressTypeFlags: ADDRESS_TYPE_FLAG_BTL8,
        ..Default::default()
    };
    let (object, path) = (driver.as_ptr(), driver.registry_path());
    // SAFETY: these are DriverEntry's arguments, and Storport copies the data.
    NtStatus(unsafe { sys::StorPortInitialize(object, path, &mut data, null_mut()) }).ok()
}

/// Where the boxed miniport is, if there is one.
///
/// # Safety
/// `extension` is Storport's, which it zeroes when it first makes it.
unsafe fn place<'a, M>(extension: Extension) -> &'a AtomicPtr<M> {
    // SAFETY: the caller's.
    unsafe { &*extension.cast() }
}

unsafe extern "system" fn find_adapter<M: Miniport>(
    _: Extension,
    _pdo: *mut c_void,
    _fdo: *mut c_void,
    _lower: *mut c_void,
    _arguments: *mut u8,
    configuration: *mut sys::PORT_CONFIGURATION_INFORMATION,
    _again: *mut u8,
) -> u32 {
    // SAFETY: Storport lends the structure.
    let it = unsafe { &mut *configuration };
    it.VirtualDevice = 1;
    it.MaximumTransferLength = M::LIMITS.transfer;
    it.NumberOfPhysicalBreaks = M::LIMITS.transfer / PAGE_SIZE + 1;
    (it.NumberOfBuses, it.MaximumNumberOfTargets) = (1, M::LIMITS.targets);
    it.MaximumNumberOfLogicalUnits = SCSI_MAXIMUM_LUNS_PER_TARGET;
    it.MapBuffers = STOR_MAP_NO_BUFFERS;
    it.Dma64BitAddresses = SCSI_DMA64_MINIPORT_FULL64BIT_SUPPORTED;
    it.SynchronizationModel = StorSynchronizeFullDuplex;
    it.MaxNumberOfIO = M::LIMITS.requests;
    it.MaxIOsPerLun = M::LIMITS.requests_per_unit.into();
    it.InitialLunQueueDepth = it.MaxIOsPerLun;
    SP_RETURN_FOUND
}

/// It may run above `DISPATCH_LEVEL`, so it only asks for the next stage.
unsafe extern "system" fn initialize<M: Miniport>(extension: Extension) -> u8 {
    let (routine, mut granted) = (initialize_passively::<M> as *const c_void, 0_i32);
    // SAFETY: this notification takes a routine and a LONG for the answer.
    unsafe {
        sys::StorPortNotification(EnablePassiveInitialization, extension, routine, &raw mut granted)
    };
    (granted != 0).into()
}

unsafe extern "system" fn initialize_passively<M: Miniport>(extension: Extension) -> u8 {
    // SAFETY: Storport passes the extension, at PASSIVE_LEVEL, and has not yet started the adapter.
    let (passive, stopped, place) =
        unsafe { (&Passive::assume(), take::<M>(extension), place::<M>(extension)) };
    let adapter = Adapter(extension);
    let started =
        adapter.pdo().and_then(|pdo| M::start(passive, adapter, pdo, stopped)).and_then(boxed);
    let started = started.map(|miniport| place.store(Box::into_raw(miniport), Ordering::Release));
    started.inspect_err(|status| error!("cannot start the adapter: {status}")).is_ok().into()
}

unsafe extern "system" fn free<M: Miniport>(extension: Extension) {
    // SAFETY: this is Storport's last call.
    drop(unsafe { take::<M>(extension) });
}

/// # Safety
/// As for [`place`], and no other call from Storport is under way.
unsafe fn take<M>(extension: Extension) -> Option<Box<M>> {
    // SAFETY: the pointer is the box that was leaked there.
    unsafe {
        let miniport = NonNull::new(place::<M>(extension).swap(null_mut(), Ordering::AcqRel))?;
        Some(Box::from_raw(miniport.as_ptr()))
    }
}

/// # Safety
/// As for [`place`], and the result is not used once the call from Storport has returned.
unsafe fn miniport<'a, M>(extension: Extension) -> Option<&'a M> {
    // SAFETY: the box is freed only while Storport makes no other call.
    unsafe { place::<M>(extension).load(Ordering::Acquire).as_ref() }
}

unsafe extern "system" fn start_io<M: Miniport>(
    extension: Extension,
    srb: *mut sys::SCSI_REQUEST_BLOCK,
) -> u8 {
    // SAFETY: Storport passes the extension, and gives the request up.
    let (miniport, srb) = unsafe { (miniport::<M>(extension), Srb::new(Adapter(extension), srb)) };
    match (miniport, srb.function()) {
        (_, Function::Formality) | (None, Function::StopAdapter) => {
            srb.complete(SrbStatus::Success)
        }
        (None, _) => srb.complete(SrbStatus::NoAdapter),
        (Some(miniport), _) => miniport.start_io(srb),
    }
    1
}

unsafe extern "system" fn reset_bus<M: Miniport>(extension: Extension, _path: u32) -> u8 {
    // SAFETY: Storport passes the extension.
    unsafe { miniport::<M>(extension) }.is_none_or(M::reset_bus).into()
}

/// The two controls that every miniport must have come above `DISPATCH_LEVEL`, and need nothing.
unsafe extern "system" fn adapter_control(_: Extension, control: u32, list: *mut c_void) -> u32 {
    if control == ScsiQuerySupportedControlTypes {
        let list = list.cast::<sys::SCSI_SUPPORTED_CONTROL_TYPE_LIST>();
        for supported in [ScsiQuerySupportedControlTypes, ScsiStopAdapter, ScsiRestartAdapter] {
            // SAFETY: this control comes with a list that is as long as it says.
            unsafe {
                if supported < (*list).MaxControlType {
                    (&raw mut (*list).SupportedTypeList)
                        .cast::<u8>()
                        .add(supported as usize)
                        .write(1);
                }
            }
        }
    }
    ScsiAdapterControlSuccess
}
