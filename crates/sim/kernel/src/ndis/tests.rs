//! Registration. The rules are tested by the miniport in `tests/c`.

use ribs_wdk_abi::constant;

use super::{abi::*, device::NdisMRegisterMiniportDriver};
use crate::{ImageId, abi::*, io, testing::run};

/// Registers a miniport whose handlers are never called, as `change` leaves it.
fn register(change: fn(&mut NDIS_MINIPORT_DRIVER_CHARACTERISTICS)) -> u32 {
    let mut characteristics = NDIS_MINIPORT_DRIVER_CHARACTERISTICS {
        Header: NDIS_OBJECT_HEADER {
            Type: constant("NDIS_OBJECT_TYPE_MINIPORT_DRIVER_CHARACTERISTICS") as u8,
            Revision: 2,
            Size: size_of::<NDIS_MINIPORT_DRIVER_CHARACTERISTICS>() as u16,
        },
        MajorNdisVersion: 6,
        MinorNdisVersion: 30,
        InitializeHandlerEx: 1,
        PauseHandler: 1,
        RestartHandler: 1,
        OidRequestHandler: 1,
        SendNetBufferListsHandler: 1,
        ReturnNetBufferListsHandler: 1,
        HaltHandlerEx: 1,
        UnloadHandler: 1,
        CancelSendHandler: 1,
        DevicePnPEventNotifyHandler: 1,
        ShutdownHandlerEx: 1,
        CancelOidRequestHandler: 1,
        ..Default::default()
    };
    change(&mut characteristics);
    run(move |k| {
        let (driver, path) =
            (io::Driver::create(k, "test", ImageId::HOST), UNICODE_STRING::default());
        NdisMRegisterMiniportDriver(k, driver, &path, 0, &characteristics, &mut 0) as u32
    })
}

#[test]
fn registration_refuses_a_wrong_version_or_a_missing_handler() {
    assert_eq!(register(|_| ()), 0);
    assert_eq!(register(|it| it.MajorNdisVersion = 5), 0xc0010004);
    assert_eq!(register(|it| it.CancelSendHandler = 0), 0xc0010005);
    assert_eq!(register(|it| it.CheckForHangHandlerEx = 1), 0xc0010005);
    assert_eq!(register(|it| it.Header.Revision = 1), 0xc0010005);
}
