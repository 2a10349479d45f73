//! The miniport's entry points.

#![expect(unsafe_code, reason = "NDIS calls these")]

use alloc::boxed::Box;
use core::{
    ffi::{CStr, c_void},
    ptr::null_mut,
    slice,
    sync::atomic::{AtomicPtr, Ordering},
    task::Poll,
};

use ribs_wdm::{DriverObject, NtStatus, Passive, Result, Roster, boxed, error};
use wdk_sys::DRIVER_OBJECT;

use crate::sys::{self, NDIS_HANDLE, NDIS_STATUS, NET_BUFFER_LIST, header};
use crate::{Adapter, Chain, Description, PacketFilter, ReceiveList, SendList, Statistics, oid};

ribs_wdk_abi::constants! {
    u8: NDIS_MINIPORT_MAJOR_VERSION, NDIS_MINIPORT_MINOR_VERSION;
    u32: NDIS_WDM_DRIVER, NdisDevicePnPEventSurpriseRemoved, NdisShutdownPowerOff,
        NdisRequestQueryInformation, NdisRequestQueryStatistics, NdisRequestSetInformation,
        OID_GEN_MINIPORT_RESTART_ATTRIBUTES;
    i32: NDIS_STATUS_SUCCESS, NDIS_STATUS_PENDING, NDIS_STATUS_FAILURE, NDIS_STATUS_RESOURCES,
        NDIS_STATUS_NOT_ACCEPTED;
}

/// One adapter. It starts out paused. NDIS halts it by dropping it, at `PASSIVE_LEVEL`, while it is
/// paused.
pub trait Miniport: Sync + Sized + 'static {
    /// The vendor's description of the adapter.
    const NAME: &CStr;
    /// The driver's major and minor version.
    const VERSION: (u8, u8);
    /// The length of the multicast list.
    const MULTICAST_ADDRESSES: usize;

    /// Sets the adapter up, without indicating anything.
    fn new(passive: &Passive, adapter: Adapter) -> Result<Self>;
    /// NDIS now knows the adapter, and takes indications of its link.
    fn start(&self, passive: &Passive) -> Result;
    /// The device has been removed, or the machine is shutting down.
    fn stop(&self, passive: &Passive);
    /// Around a sleep for which NDIS pauses the adapter and does not halt it. Without power, the
    /// adapter must be still and indicate nothing.
    fn set_power(&self, passive: &Passive, on: bool);
    /// Whether [`Self::stop`] has been called.
    fn is_stopped(&self) -> bool;

    /// Lets traffic flow.
    fn restart(&self, passive: &Passive);
    /// Refuses sends and stops indicating. Ready once every send is completed and every indicated
    /// frame is back; if that is later, [`Adapter::pause_complete`] says when.
    fn pause(&self, passive: &Passive) -> Poll<()>;

    /// Each list has to reach [`Adapter::complete`].
    fn send(&self, lists: Chain<SendList>);
    /// Aborts the waiting sends with this [`SendList::cancel_id`].
    fn cancel_sends(&self, id: usize);
    /// Takes back what [`Adapter::indicate`] passed up.
    fn returned(&self, lists: Chain<ReceiveList>);

    fn description(&self) -> Description;
    fn statistics(&self) -> Statistics;
    fn set_packet_filter(&self, filter: PacketFilter);
    fn set_multicast_list(&self, addresses: &[[u8; 6]]);
}

/// For the unload routine, which is given no context.
static DRIVER: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

/// A static cannot be generic, so the driver's Natvis view of this type says what the adapters are.
struct Adapters(Roster<c_void, 256>);

static ADAPTERS: Adapters = Adapters(Roster::new());

/// Hands the driver object over to NDIS; the body of a miniport's `DriverEntry`.
pub fn register<M: Miniport>(_: &Passive, driver: &DriverObject) -> Result {
    let mut characteristics = sys::NDIS_MINIPORT_DRIVER_CHARACTERISTICS {
        Header: header!(
            NDIS_OBJECT_TYPE_MINIPORT_DRIVER_CHARACTERISTICS,
            NDIS_MINIPORT_DRIVER_CHARACTERISTICS_REVISION_2,
            NDIS_SIZEOF_MINIPORT_DRIVER_CHARACTERISTICS_REVISION_2
        ),
        MajorNdisVersion: NDIS_MINIPORT_MAJOR_VERSION,
        MinorNdisVersion: NDIS_MINIPORT_MINOR_VERSION,
        MajorDriverVersion: M::VERSION.0,
        MinorDriverVersion: M::VERSION.1,
        Flags: NDIS_WDM_DRIVER,
        SetOptionsHandler: None,
        InitializeHandlerEx: initialize::<M>,
        HaltHandlerEx: halt::<M>,
        UnloadHandler: unload,
        PauseHandler: pause::<M>,
        RestartHandler: restart::<M>,
        OidRequestHandler: oid_request::<M>,
        SendNetBufferListsHandler: send::<M>,
        ReturnNetBufferListsHandler: returned::<M>,
        CancelSendHandler: cancel_send::<M>,
        CheckForHangHandlerEx: None,
        ResetHandlerEx: None,
        DevicePnPEventNotifyHandler: pnp_event::<M>,
        ShutdownHandlerEx: shutdown::<M>,
        CancelOidRequestHandler: cancel_oid_request,
        DirectOidRequestHandler: None,
        CancelDirectOidRequestHandler: None,
    };
    let (object, path) = (driver.as_ptr().cast(), driver.registry_path().cast());
    // SAFETY: these are DriverEntry's arguments, and NDIS copies the characteristics.
    NtStatus(unsafe {
        sys::NdisMRegisterMiniportDriver(
            object,
            path,
            null_mut(),
            &mut characteristics,
            DRIVER.as_ptr(),
        )
    })
    .ok()
}

unsafe extern "system" fn unload(_: *mut DRIVER_OBJECT) {
    // SAFETY: only a driver that registered is unloaded this way.
    unsafe { sys::NdisMDeregisterMiniportDriver(DRIVER.load(Ordering::Relaxed)) };
}

unsafe extern "system" fn initialize<M: Miniport>(
    handle: NDIS_HANDLE,
    _driver_context: NDIS_HANDLE,
    _parameters: *mut c_void,
) -> NDIS_STATUS {
    // SAFETY: NDIS initialises at PASSIVE_LEVEL.
    let passive = unsafe { &Passive::assume() };
    let started = M::new(passive, Adapter(handle)).and_then(boxed).and_then(|miniport| {
        Adapter(handle).set_attributes(passive, &*miniport)?;
        miniport.start(passive).map(|()| ADAPTERS.0.add(Box::into_raw(miniport).cast()))
    });
    match started.inspect_err(|status| error!("cannot initialise the adapter: {status}")) {
        Ok(()) => NDIS_STATUS_SUCCESS,
        Err(NtStatus(NDIS_STATUS_RESOURCES)) => NDIS_STATUS_RESOURCES,
        Err(_) => NDIS_STATUS_FAILURE,
    }
}

unsafe extern "system" fn halt<M: Miniport>(context: NDIS_HANDLE, _action: u32) {
    ADAPTERS.0.remove(context);
    // SAFETY: the context is the box that `initialize` leaked, and this is the last call with it.
    drop(unsafe { Box::from_raw(context.cast::<M>()) });
}

/// # Safety
///
/// `context` is that of an adapter that has not been halted.
#[inline]
unsafe fn miniport<'a, M>(context: NDIS_HANDLE) -> &'a M {
    // SAFETY: the caller's.
    unsafe { &*context.cast() }
}

unsafe extern "system" fn pause<M: Miniport>(context: NDIS_HANDLE, _: *mut c_void) -> NDIS_STATUS {
    // SAFETY: NDIS passes our context, at PASSIVE_LEVEL.
    match unsafe { miniport::<M>(context).pause(&Passive::assume()) } {
        Poll::Ready(()) => NDIS_STATUS_SUCCESS,
        Poll::Pending => NDIS_STATUS_PENDING,
    }
}

unsafe extern "system" fn restart<M: Miniport>(
    context: NDIS_HANDLE,
    parameters: *mut sys::NDIS_MINIPORT_RESTART_PARAMETERS,
) -> NDIS_STATUS {
    // SAFETY: NDIS passes our context, at PASSIVE_LEVEL, and a list that we may modify. The OID
    // gives the type of an entry's data.
    unsafe {
        let miniport = miniport::<M>(context);
        miniport.restart(&Passive::assume());
        let mut entry = (*parameters).RestartAttributes;
        while !entry.is_null() {
            if (*entry).Oid == OID_GEN_MINIPORT_RESTART_ATTRIBUTES {
                let general: *mut sys::NDIS_RESTART_GENERAL_ATTRIBUTES =
                    (&raw mut (*entry).Data).cast();
                let mtu = miniport.description().mtu;
                ((*general).MtuSize, (*general).LookaheadSize) = (mtu, mtu);
            }
            entry = (*entry).Next;
        }
    }
    NDIS_STATUS_SUCCESS
}

unsafe extern "system" fn oid_request<M: Miniport>(
    context: NDIS_HANDLE,
    request: *mut sys::NDIS_OID_REQUEST,
) -> NDIS_STATUS {
    // SAFETY: NDIS passes our context, and a request that is ours until we return.
    let (miniport, request) = unsafe { (miniport::<M>(context), &mut *request) };
    let kind = request.RequestType;
    let query = kind == NdisRequestQueryInformation || kind == NdisRequestQueryStatistics;
    if miniport.is_stopped() {
        return NDIS_STATUS_NOT_ACCEPTED;
    } else if !query && kind != NdisRequestSetInformation {
        return oid::NDIS_STATUS_NOT_SUPPORTED;
    }
    let buffer = match (request.InformationBuffer, request.InformationBufferLength as usize) {
        (start, _) if start.is_null() => &mut [],
        // SAFETY: a query or a set describes its buffer this way.
        (start, size) => unsafe { slice::from_raw_parts_mut(start, size) },
    };
    let outcome = if query {
        oid::query(miniport, request.Oid, buffer)
    } else {
        // SAFETY: NDIS makes these requests at PASSIVE_LEVEL.
        oid::set(&unsafe { Passive::assume() }, miniport, request.Oid, buffer)
    };
    let (status, used, needed) = match outcome {
        Ok(used) => (NDIS_STATUS_SUCCESS, used, 0),
        Err(refusal) => (refusal.status, 0, refusal.bytes_needed),
    };
    (request.BytesUsed, request.BytesNeeded) = (used as u32, needed as u32);
    status
}

/// No request is ever pending.
unsafe extern "system" fn cancel_oid_request(_context: NDIS_HANDLE, _id: *mut c_void) {}

unsafe extern "system" fn send<M: Miniport>(
    context: NDIS_HANDLE,
    lists: *mut NET_BUFFER_LIST,
    _port: u32,
    _flags: u32,
) {
    // SAFETY: NDIS passes our context, and gives the lists up.
    unsafe { miniport::<M>(context).send(Chain::from_raw(lists)) };
}

unsafe extern "system" fn returned<M: Miniport>(
    context: NDIS_HANDLE,
    lists: *mut NET_BUFFER_LIST,
    _flags: u32,
) {
    // SAFETY: NDIS passes our context, and lists that we indicated.
    unsafe { miniport::<M>(context).returned(Chain::from_raw(lists)) };
}

unsafe extern "system" fn cancel_send<M: Miniport>(context: NDIS_HANDLE, id: *mut c_void) {
    // SAFETY: NDIS passes our context.
    unsafe { miniport::<M>(context) }.cancel_sends(id.addr());
}

unsafe extern "system" fn pnp_event<M: Miniport>(
    context: NDIS_HANDLE,
    event: *mut sys::NET_DEVICE_PNP_EVENT,
) {
    // SAFETY: NDIS passes our context and an event, at PASSIVE_LEVEL.
    unsafe {
        if (*event).DevicePnPEvent == NdisDevicePnPEventSurpriseRemoved {
            miniport::<M>(context).stop(&Passive::assume());
        }
    }
}

unsafe extern "system" fn shutdown<M: Miniport>(context: NDIS_HANDLE, action: u32) {
    if action == NdisShutdownPowerOff {
        // SAFETY: NDIS passes our context, and for this action calls at PASSIVE_LEVEL.
        unsafe { miniport::<M>(context).stop(&Passive::assume()) };
    }
}
