//! The sizes that other drivers are built against. A change here breaks them, unless it is a table
//! growing with its version.

use crate::{Event, lower::*, upper::*, verbs::*};

macro_rules! assert_sizes {
    ($($type:ty = $size:literal),+ $(,)?) => {
        $(const _: () = assert!(size_of::<$type>() == $size, stringify!($type));)+
    };
}

assert_sizes! {
    IoInterface = 64, IoController = 120, IoService = 72,
    AlInterface = 232, ClientCallbacks = 80, ClInterface = 56, HcaRegistration = 40, Verbs = 304,
    Event = 8,
    Group = 60, GroupRequest = 40, MadRequest = 80, Path = 56, PathRequest = 40, Patience = 8,
    PkeyEntry = 4, PortAttributes = 32,
    AgentRequest = 8, MadArrival = 72, Table = 24, TableRequest = 40,
    CmEvent = 56, ConnectRequest = 120, ConnectionInfo = 104, IpHeader = 36, ListenRequest = 16,
    LookupRequest = 96, Offer = 32, Service = 24,
    AddressHandle = 64, AddressVector = 52, Callback = 16, Completion = 40, CqInfo = 8,
    Datagram = 48, DmaAddresses = 16, HcaAttributes = 128, Keys = 8, Posted = 8, QpChange = 8,
    QpConnection = 80, QpInfo = 24, QpRequest = 24, Receive = 24, RegionInfo = 24, Remote = 16,
    Segment = 16, SendRequest = 88, SrqCapacity = 8, SrqInfo = 12,
}
