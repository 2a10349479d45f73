//! OID requests. They come one at a time, but also during a pause or a restart.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use ribs_sim_base::Topic;
use ribs_wdk_abi::constants;

use super::{abi::*, broken, lend, miniport::Miniport, power::Supply, require};
use crate::{Export, ImageId, Kernel};

constants! {
    u32: NdisRequestQueryInformation, NdisRequestSetInformation, NDIS_PACKET_TYPE_DIRECTED,
        NDIS_PACKET_TYPE_MULTICAST, NDIS_PACKET_TYPE_BROADCAST, OID_GEN_CURRENT_LOOKAHEAD,
        OID_GEN_CURRENT_PACKET_FILTER, OID_802_3_MULTICAST_LIST, OID_GEN_STATISTICS,
        OID_PNP_QUERY_POWER, OID_PNP_SET_POWER, NdisDeviceStateD0;
    i32: NDIS_STATUS_NOT_ACCEPTED, NDIS_STATUS_BUFFER_TOO_SHORT, NDIS_STATUS_INVALID_LENGTH, NDIS_STATUS_ADAPTER_NOT_READY;
}

pub(super) const EXPORTS: &[Export] = exports![NdisMOidRequestComplete];

/// The limit of Driver Verifier's rule NdisTimedOidComplete.
const COMPLETION_LIMIT: Duration = Duration::from_secs(12);

macro_rules! named {
    ($($oid:ident),+ $(,)?) => { [$((ribs_wdk_abi::constant(stringify!($oid)) as u32, stringify!($oid))),+] };
}

/// From "Mandatory OIDs for miniport drivers" in Microsoft's documentation.
const MANDATORY_QUERIES: [(u32, &str); 12] = named![
    OID_GEN_INTERRUPT_MODERATION,
    OID_GEN_MAXIMUM_TOTAL_SIZE,
    OID_GEN_RCV_OK,
    OID_GEN_RECEIVE_BLOCK_SIZE,
    OID_GEN_RECEIVE_BUFFER_SPACE,
    OID_GEN_STATISTICS,
    OID_GEN_TRANSMIT_BLOCK_SIZE,
    OID_GEN_TRANSMIT_BUFFER_SPACE,
    OID_GEN_VENDOR_DESCRIPTION,
    OID_GEN_VENDOR_DRIVER_VERSION,
    OID_GEN_VENDOR_ID,
    OID_GEN_XMIT_OK,
];
const MANDATORY_SETS: [(u32, &str); 4] = named![
    OID_GEN_CURRENT_LOOKAHEAD,
    OID_GEN_CURRENT_PACKET_FILTER,
    OID_GEN_LINK_PARAMETERS,
    OID_802_3_MULTICAST_LIST,
];

/// How a miniport refused an OID request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OidError {
    pub status: i32,
    pub bytes_needed: u32,
}

#[derive(Default)]
pub(super) struct Requests {
    busy: Cell<bool>,
    /// The request that the driver has, and its status once the driver has completed it.
    current: Cell<*mut NDIS_OID_REQUEST>,
    outcome: Cell<Option<NDIS_STATUS>>,
    /// What protocols have set, and NDIS sets again after a sleep.
    settings: RefCell<BTreeMap<u32, Vec<u8>>>,
}

impl Requests {
    pub fn is_idle(&self) -> bool {
        !self.busy.get()
    }

    pub fn forget_settings(&self) {
        self.settings.take();
    }
}

/// The right to make requests of an adapter.
struct Turn<'a> {
    k: &'a Kernel,
    miniport: &'a Miniport,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.miniport.requests.busy.set(false);
    }
}

pub(super) fn query(
    k: &Kernel,
    miniport: &Miniport,
    oid: u32,
    room: usize,
) -> Result<Vec<u8>, OidError> {
    Turn::take(k, miniport).query(oid, room)
}

pub(super) fn set(k: &Kernel, miniport: &Miniport, oid: u32, data: &[u8]) -> Result<(), OidError> {
    Turn::take(k, miniport).set(oid, data)
}

/// As a performance monitor may, at any moment.
pub(super) fn query_statistics_meanwhile(k: &Kernel, miniport: Rc<Miniport>) {
    let room = ribs_wdk_abi::layout("NDIS_STATISTICS_INFO").size;
    k.spawn("monitor", move |k| query(k, &miniport, OID_GEN_STATISTICS, room).is_ok());
}

/// Tells the adapter of a device power state, which is `supply` to NDIS.
pub(super) fn set_power(k: &Kernel, miniport: &Miniport, state: u32, supply: Supply) {
    let (turn, bytes) = (Turn::take(k, miniport), state.to_le_bytes());
    miniport.supply.set(Supply::On);
    if state != NdisDeviceStateD0 {
        let answer = turn.request(NdisRequestQueryInformation, OID_PNP_QUERY_POWER, &bytes);
        require(k, answer.is_ok(), "OID_PNP_QUERY_POWER failed");
    }
    match turn.set(OID_PNP_SET_POWER, &bytes) {
        Ok(()) | Err(OidError { status: NDIS_STATUS_NOT_ACCEPTED, .. }) => {}
        Err(OidError { status, .. }) => {
            k.violation(format!("OID_PNP_SET_POWER failed, {status:#x}"))
        }
    }
    miniport.supply.set(supply);
}

/// Sets again what protocols had set before a sleep, or during it.
pub(super) fn restore(k: &Kernel, miniport: &Miniport) {
    let turn = Turn::take(k, miniport);
    for (oid, data) in miniport.requests.settings.take() {
        if let Err(OidError { status, .. }) = turn.set(oid, &data) {
            k.log(
                Topic::Network,
                format_args!("{}: OID {oid:#x} failed, {status:#x}", miniport.name),
            );
        }
    }
}

pub(super) fn set_multicast_list(k: &Kernel, miniport: &Miniport, list: &[[u8; 6]]) {
    let result = set(k, miniport, OID_802_3_MULTICAST_LIST, list.as_flattened());
    if let Err(OidError { status, .. }) = result {
        let (name, count) = (&miniport.name, list.len());
        k.log(Topic::Network, format_args!("{name}: {count} groups were refused, {status:#x}"));
    }
}

/// Asks what Windows may ask of any adapter, and opens its packet filter as TCP/IP does.
pub(super) fn bind(k: &Kernel, miniport: &Miniport) {
    for (oid, name) in MANDATORY_QUERIES.into_iter().chain(MANDATORY_SETS) {
        let listed = miniport.attributes.borrow().oids.contains(&oid);
        require(k, listed, format_args!("SupportedOidList lacks the mandatory {name}"));
    }
    let turn = Turn::take(k, miniport);
    for (oid, name) in MANDATORY_QUERIES {
        let answer =
            turn.query(oid, 0).or_else(|refusal| turn.query(oid, refusal.bytes_needed as usize));
        if let Err(OidError { status, .. }) = answer {
            broken(k, format!("a query of the mandatory {name} failed, {status:#x}"));
        }
    }
    let filter =
        NDIS_PACKET_TYPE_DIRECTED | NDIS_PACKET_TYPE_MULTICAST | NDIS_PACKET_TYPE_BROADCAST;
    for (oid, value) in [(OID_GEN_CURRENT_LOOKAHEAD, 128), (OID_GEN_CURRENT_PACKET_FILTER, filter)]
    {
        if let Err(OidError { status, .. }) = turn.set(oid, &value.to_le_bytes()) {
            broken(k, format!("setting the mandatory OID {oid:#x} failed, {status:#x}"));
        }
    }
}

impl<'a> Turn<'a> {
    fn take(k: &'a Kernel, miniport: &'a Miniport) -> Self {
        k.wait_until("another OID request", None, || !miniport.requests.busy.replace(true));
        Self { k, miniport }
    }

    fn query(&self, oid: u32, room: usize) -> Result<Vec<u8>, OidError> {
        self.request(NdisRequestQueryInformation, oid, &vec![0xa5; room])
    }

    fn set(&self, oid: u32, data: &[u8]) -> Result<(), OidError> {
        let result = self.request(NdisRequestSetInformation, oid, data).map(drop);
        let lasting =
            [OID_GEN_CURRENT_LOOKAHEAD, OID_GEN_CURRENT_PACKET_FILTER, OID_802_3_MULTICAST_LIST];
        if lasting.contains(&oid) && (result.is_ok() || !self.miniport.takes_requests()) {
            self.miniport.requests.settings.borrow_mut().insert(oid, data.to_vec());
        }
        result
    }

    /// Gives the driver `request`, and returns its final status.
    fn submit(&self, request: *mut NDIS_OID_REQUEST) -> NDIS_STATUS {
        let Self { k, miniport } = *self;
        let (Requests { current, outcome, .. }, start) = (&miniport.requests, k.now());
        current.set(request);
        let handler = miniport.driver.handlers.OidRequestHandler;
        let status = miniport.call(k, "MiniportOidRequest", handler, &[request.addr()]);
        let pended = status == NDIS_STATUS_PENDING;
        let left = COMPLETION_LIMIT.checked_sub(k.now() - start);
        let is_done = || !pended || outcome.get().is_some();
        if left.is_none() || !k.wait_until("a miniport", left, is_done) {
            k.violation(format_args!("an OID request took more than {COMPLETION_LIMIT:?}"));
        }
        current.take();
        match outcome.take() {
            Some(_) if !pended => {
                k.violation("an OID request was completed although it did not pend")
            }
            outcome => outcome.unwrap_or(status),
        }
    }

    /// Returns the bytes that the driver wrote or read.
    fn request(&self, RequestType: u32, Oid: u32, data: &[u8]) -> Result<Vec<u8>, OidError> {
        const KIND: &str = "OID buffer";
        let k = self.k;
        if !self.miniport.takes_requests() {
            return Err(OidError { status: NDIS_STATUS_ADAPTER_NOT_READY, bytes_needed: 0 });
        }
        let buffer = (!data.is_empty()).then(|| k.allocate(KIND, data.len(), ImageId::KERNEL));
        let InformationBuffer = buffer.unwrap_or_default();
        k.write_bytes(InformationBuffer, data);
        let request = NDIS_OID_REQUEST {
            Header: header!(
                NDIS_OBJECT_TYPE_OID_REQUEST,
                NDIS_OID_REQUEST_REVISION_1,
                NDIS_SIZEOF_OID_REQUEST_REVISION_1
            ),
            RequestType,
            Oid,
            InformationBuffer,
            InformationBufferLength: data.len() as u32,
            ..Default::default()
        };
        let (status, NDIS_OID_REQUEST { BytesDone, BytesNeeded, .. }) =
            lend(k, request, |request| (self.submit(request), k.read(request)));
        require(k, BytesDone as usize <= data.len(), "an OID request claims more than its buffer");
        let too_short =
            [NDIS_STATUS_BUFFER_TOO_SHORT, NDIS_STATUS_INVALID_LENGTH].contains(&status);
        require(k, !too_short || BytesNeeded != 0, "an OID buffer was refused without BytesNeeded");
        let bytes = k.read_bytes(InformationBuffer, BytesDone as usize);
        if let Some(buffer) = buffer {
            k.free(KIND, buffer);
        }
        match status {
            NDIS_STATUS_SUCCESS => Ok(bytes),
            _ => Err(OidError { status, bytes_needed: BytesNeeded }),
        }
    }
}

fn NdisMOidRequestComplete(
    k: &Kernel,
    handle: NDIS_HANDLE,
    request: *mut NDIS_OID_REQUEST,
    status: NDIS_STATUS,
) {
    let miniport = Miniport::named(k, handle);
    if request.is_null() || miniport.requests.current.take() != request {
        k.violation("an OID request was completed twice, or was never made");
    }
    if status == NDIS_STATUS_PENDING {
        k.violation("an OID request was completed with NDIS_STATUS_PENDING");
    }
    miniport.requests.outcome.set(Some(status));
}
