//! A stand-in miniport that loops frames back, and breaks one rule on request.

use std::{cell::Cell, ptr, time::Duration};

use ribs_wdk_abi::constant;

use super::{abi::*, attributes::*, buffers::*, device::*, miniport::*, receive::*, send::*};
use crate::{
    ImageId, Kernel,
    abi::*,
    io::{self, Device},
    testing::{assert_stops, run},
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    NoAttributes,
    OldPowerCapabilities,
    MulticastMac,
    UnlistedOid,
    FailedOid,
    CompletedTwice,
    ChangedFrame,
    KeptSend,
    LateSend,
    EndlessPause,
    SentWhilePaused,
    FalseDispatchFlag,
    WrongCount,
    WrongSource,
    IndicatedUnderLock,
    ReusedReceive,
    EarlyPause,
}

thread_local! {
    static FAULT: Cell<Fault> = Cell::default();
    static PAUSED: Cell<bool> = const { Cell::new(true) };
}

fn faulty(fault: Fault) -> bool {
    FAULT.get() == fault
}

const OIDS: [&str; 16] = [
    "OID_802_3_MULTICAST_LIST",
    "OID_GEN_CURRENT_LOOKAHEAD",
    "OID_GEN_CURRENT_PACKET_FILTER",
    "OID_GEN_INTERRUPT_MODERATION",
    "OID_GEN_LINK_PARAMETERS",
    "OID_GEN_MAXIMUM_TOTAL_SIZE",
    "OID_GEN_RCV_OK",
    "OID_GEN_RECEIVE_BLOCK_SIZE",
    "OID_GEN_RECEIVE_BUFFER_SPACE",
    "OID_GEN_STATISTICS",
    "OID_GEN_TRANSMIT_BLOCK_SIZE",
    "OID_GEN_TRANSMIT_BUFFER_SPACE",
    "OID_GEN_VENDOR_DESCRIPTION",
    "OID_GEN_VENDOR_DRIVER_VERSION",
    "OID_GEN_VENDOR_ID",
    "OID_GEN_XMIT_OK",
];

fn header<T>(kind: &str, Revision: u8) -> NDIS_OBJECT_HEADER {
    let Type = constant(&format!("NDIS_OBJECT_TYPE_{kind}")) as u8;
    NDIS_OBJECT_HEADER { Type, Revision, Size: size_of::<T>() as u16 }
}

fn initialize(k: &Kernel, handle: NDIS_HANDLE) -> NDIS_STATUS {
    type Registration = NDIS_MINIPORT_ADAPTER_REGISTRATION_ATTRIBUTES;
    type General = NDIS_MINIPORT_ADAPTER_GENERAL_ATTRIBUTES;
    let Header = header::<Registration>("MINIPORT_ADAPTER_REGISTRATION_ATTRIBUTES", 2);
    let registration =
        Registration { Header, MiniportAdapterContext: handle, ..Default::default() };
    NdisMSetMiniportAttributes(k, handle, (&raw const registration).cast());
    let oids = OIDS.map(|name| constant(name) as u32);
    let power =
        header::<[u8; 60]>("DEFAULT", if faulty(Fault::OldPowerCapabilities) { 1 } else { 2 });
    let general = General {
        Header: header::<General>("MINIPORT_ADAPTER_GENERAL_ATTRIBUTES", 2),
        MtuSize: 1500,
        MacAddressLength: 6,
        CurrentMacAddress: [if faulty(Fault::MulticastMac) { 3 } else { 2 }; 32],
        SupportedOidList: oids.as_ptr(),
        SupportedOidListLength: if faulty(Fault::UnlistedOid) { 60 } else { 64 },
        PowerManagementCapabilitiesEx: &power,
        ..Default::default()
    };
    if !faulty(Fault::NoAttributes) {
        NdisMSetMiniportAttributes(k, handle, (&raw const general).cast());
    }
    NDIS_STATUS_SUCCESS
}

fn request(_: &Kernel) -> NDIS_STATUS {
    if faulty(Fault::FailedOid) { NDIS_STATUS_FAILURE } else { NDIS_STATUS_SUCCESS }
}

fn restart(_: &Kernel) -> NDIS_STATUS {
    PAUSED.set(false);
    NDIS_STATUS_SUCCESS
}

fn pause(k: &Kernel, handle: NDIS_HANDLE) -> NDIS_STATUS {
    PAUSED.set(true);
    if !faulty(Fault::EndlessPause) {
        NdisMPauseComplete(k, handle);
    }
    NDIS_STATUS_PENDING
}

fn send(k: &Kernel, handle: NDIS_HANDLE, list: *mut NET_BUFFER_LIST) {
    let buffer = k.read(list).FirstNetBuffer;
    let refuse = PAUSED.get() && !faulty(Fault::SentWhilePaused);
    let status = if refuse { constant("NDIS_STATUS_PAUSED") as i32 } else { NDIS_STATUS_SUCCESS };
    k.update(list, |list| list.Status = status);
    if !PAUSED.get() {
        indicate(k, handle, &data(k, &k.read(buffer)));
    }
    k.update(buffer, |buffer| buffer.DataLength -= u32::from(faulty(Fault::ChangedFrame)));
    if faulty(Fault::LateSend) {
        k.clock.advance_to(k.now() + Duration::from_secs(23));
    }
    let completions =
        usize::from(!faulty(Fault::KeptSend)) + usize::from(faulty(Fault::CompletedTwice));
    for _ in 0..completions {
        NdisMSendNetBufferListsComplete(k, handle, list, 0);
    }
}

fn indicate(k: &Kernel, handle: NDIS_HANDLE, frame: &[u8]) {
    let memory = k.allocate_pool(frame.len(), *b"test", ImageId::HOST);
    k.write_bytes(memory, frame);
    let Header = header::<NET_BUFFER_LIST_POOL_PARAMETERS>("DEFAULT", 1);
    let pool =
        NET_BUFFER_LIST_POOL_PARAMETERS { Header, fAllocateNetBuffer: 1, ..Default::default() };
    let pool = NdisAllocateNetBufferListPool(k, handle, &pool);
    let mdl = NdisAllocateMdl(k, handle, memory, frame.len() as u32);
    let list = NdisAllocateNetBufferAndNetBufferList(k, pool, 0, 0, mdl, 0, frame.len());
    k.update(list, |list| list.SourceHandle = if faulty(Fault::WrongSource) { 0 } else { handle });
    let count = if faulty(Fault::WrongCount) { 2 } else { 1 };
    if faulty(Fault::IndicatedUnderLock) {
        k.raise_irql(DISPATCH_LEVEL);
        k.acquire_lock(k.allocate_pool(8, *b"lock", ImageId::HOST).addr());
    }
    NdisMIndicateReceiveNetBufferLists(k, handle, list, 0, count, 0);
    if faulty(Fault::ReusedReceive) {
        k.write(memory, !frame[0]);
    }
}

fn give_back(k: &Kernel, _: NDIS_HANDLE, list: *mut NET_BUFFER_LIST) {
    let NET_BUFFER { MdlChain, NdisPoolHandle, .. } = k.read(k.read(list).FirstNetBuffer);
    NdisFreeNetBufferList(k, list);
    NdisFreeMdl(k, MdlChain);
    NdisFreeNetBufferListPool(k, NdisPoolHandle as *mut u8);
}

fn nothing(_: &Kernel) {}

fn characteristics() -> NDIS_MINIPORT_DRIVER_CHARACTERISTICS {
    let nothing = entry_point!(nothing);
    NDIS_MINIPORT_DRIVER_CHARACTERISTICS {
        Header: header::<NDIS_MINIPORT_DRIVER_CHARACTERISTICS>(
            "MINIPORT_DRIVER_CHARACTERISTICS",
            2,
        ),
        MajorNdisVersion: 6,
        MinorNdisVersion: 30,
        InitializeHandlerEx: entry_point!(initialize),
        PauseHandler: entry_point!(pause),
        RestartHandler: entry_point!(restart),
        OidRequestHandler: entry_point!(request),
        SendNetBufferListsHandler: entry_point!(send),
        ReturnNetBufferListsHandler: entry_point!(give_back),
        HaltHandlerEx: nothing,
        UnloadHandler: nothing,
        CancelSendHandler: nothing,
        DevicePnPEventNotifyHandler: nothing,
        ShutdownHandlerEx: nothing,
        CancelOidRequestHandler: nothing,
        ..Default::default()
    }
}

fn register(
    k: &Kernel,
    characteristics: NDIS_MINIPORT_DRIVER_CHARACTERISTICS,
) -> (io::Driver, NDIS_STATUS) {
    let (driver, path) = (io::Driver::create(k, "test", ImageId::HOST), UNICODE_STRING::default());
    (driver, NdisMRegisterMiniportDriver(k, driver, &path, 0, &characteristics, &mut 0))
}

/// Starts an adapter, sends `frame` while it runs and while it is paused, and halts it. Returns the
/// two statuses and what came back.
fn exercise(k: &Kernel, fault: Fault, frame: &[u8]) -> ([Option<i32>; 2], Vec<Vec<u8>>) {
    FAULT.set(fault);
    let (driver, _) = register(k, characteristics());
    ndisPnPAddDevice(k, driver, Device::create(k, driver, 0, 0));
    let miniport = k.ndis.miniports.borrow()[0].clone();
    assert_eq!(miniport.start(k), NDIS_STATUS_SUCCESS);
    let send = || {
        let sent = queue(k, &miniport, vec![frame.to_vec().into()]);
        k.sleep(Duration::from_millis(1));
        sent[0].status()
    };
    if faulty(Fault::FalseDispatchFlag) {
        NdisMSendNetBufferListsComplete(k, miniport.handle(), ptr::null_mut(), 1);
    }
    miniport.receives.holding.set(true);
    let running = send();
    if !faulty(Fault::EarlyPause) {
        miniport.receives.release(k, &miniport);
    }
    miniport.pause(k, 0);
    let paused = send();
    miniport.halt(k, 0);
    ([running, paused], miniport.receives.frames.take().into())
}

#[test]
fn a_sound_miniport_carries_frames_of_any_length() {
    for length in [14, 15, 60, 1514] {
        let frame: Vec<u8> = (0..length).map(|n| n as u8).collect();
        let expected = ([Some(0), Some(0xc023002a_u32 as i32)], vec![frame.clone()]);
        assert_eq!(run(move |k| exercise(k, Fault::None, &frame)), expected);
    }
}

#[test]
fn each_broken_rule_stops_the_machine() {
    for (fault, rule) in [
        (Fault::NoAttributes, "without general attributes"),
        (Fault::OldPowerCapabilities, "PowerManagementCapabilitiesEx"),
        (Fault::MulticastMac, "not a unicast address"),
        (Fault::UnlistedOid, "lacks the mandatory OID_GEN_XMIT_OK"),
        (Fault::FailedOid, "OID_GEN_INTERRUPT_MODERATION failed"),
        (Fault::CompletedTwice, "completed twice"),
        (Fault::ChangedFrame, "changed a NET_BUFFER"),
        (Fault::KeptSend, "sends outstanding"),
        (Fault::LateSend, "a send took more than 22s"),
        (Fault::EndlessPause, "MiniportPause took more than 10s"),
        (Fault::SentWhilePaused, "did not refuse a send"),
        (Fault::FalseDispatchFlag, "DISPATCH_LEVEL flag"),
        (Fault::WrongCount, "NumberOfNetBufferLists"),
        (Fault::WrongSource, "SourceHandle"),
        (Fault::IndicatedUnderLock, "under a lock"),
        (Fault::ReusedReceive, "changed before NDIS returned it"),
        (Fault::EarlyPause, "receives outstanding"),
    ] {
        assert_stops(BUGCODE_NDIS_DRIVER, rule, move |k| exercise(k, fault, &[1; 60]));
    }
}

#[test]
fn registration_refuses_a_wrong_version_or_a_missing_handler() {
    let refusal = |change: fn(&mut NDIS_MINIPORT_DRIVER_CHARACTERISTICS)| {
        let mut characteristics = characteristics();
        change(&mut characteristics);
        run(move |k| register(k, characteristics).1 as u32)
    };
    assert_eq!(refusal(|it| it.MajorNdisVersion = 5), 0xc0010004);
    assert_eq!(refusal(|it| it.CancelSendHandler = 0), 0xc0010005);
    assert_eq!(refusal(|it| it.CheckForHangHandlerEx = 1), 0xc0010005);
    assert_eq!(refusal(|it| it.Header.Revision = 1), 0xc0010005);
}
