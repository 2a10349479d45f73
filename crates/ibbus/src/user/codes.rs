//! The control codes.

#[cfg(doc)]
use crate::{upper::*, user::*, verbs::*};

open_enum! {
    /// A control code, for buffered I/O. Each says what its input is, and what output that gives.
    /// Input past the structure is ignored unless it is described.
    Ioctl(u32) {
        /// [`UserOpen`] gives [`UserOpened`]. Once, before any other code.
        OPEN = 0x81b0_e000,
        /// [`UserPort`] gives [`PortAttributes`].
        QUERY_PORT = 0x81b0_e004,
        /// [`UserPort`] gives [`PkeyEntry`].
        FIND_PKEY = 0x81b0_e008,
        /// [`UserAttribute`] gives [`UserAttributeData`].
        QUERY_ATTRIBUTE = 0x81b0_e00c,
        /// [`UserObject`]: destroys an object of any kind, unless another still uses it. That rejects
        /// a request, and ends a connection, a listener, a membership or an agent.
        DESTROY = 0x81b0_e010,
        /// Gives the [`UserObject`] of a channel, which is a queue of events.
        CREATE_CHANNEL = 0x81b0_e014,
        /// [`UserObject`]: pends until the channel has an event. It can be cancelled, and it ends
        /// with an error when the channel, the open or the HCA goes.
        WAIT = 0x81b0_e018,
        /// [`UserObject`] gives the channel's next [`UserEvent`] and its data, or no bytes. An event
        /// whose data does not fit comes without it, and stays.
        READ = 0x81b0_e01c,
        /// [`UserObject`] gives the [`UserObject`] of a watch, by which the channel gets the events of
        /// the HCA, its ports and this open's queues.
        WATCH = 0x81b0_e020,
        /// Gives the [`UserObject`] of a protection domain.
        ALLOC_PD = 0x81b0_e024,
        /// [`UserMemory`] gives [`UserRegion`]: zeroed memory that ibbus maps into the process and
        /// registers. It may have any access, and works where DMA is double-buffered. Never give it to
        /// other I/O. Administrators only, unless the setting `UserMappings` is 1.
        ALLOCATE = 0x81b0_e028,
        /// [`UserMemory`] gives [`UserRegion`]: the caller's own memory, locked and registered within
        /// the limits of the verb `register_mdl`.
        REGISTER = 0x81b0_e02c,
        /// [`UserAddress`] gives [`AddressHandle`], which only a caller with a `queue_format` needs.
        MAKE_ADDRESS = 0x81b0_e030,
        /// [`UserCreateCq`] gives [`UserCq`].
        CREATE_CQ = 0x81b0_e034,
        /// [`UserObject`] gives as many of [`Completion`] as are there and fit.
        POLL_CQ = 0x81b0_e038,
        /// [`UserArmCq`].
        ARM_CQ = 0x81b0_e03c,
        /// [`UserCreateSrq`] gives [`UserSrq`].
        CREATE_SRQ = 0x81b0_e040,
        /// [`UserArmSrq`].
        ARM_SRQ = 0x81b0_e044,
        /// [`UserCreateQp`] gives [`UserQp`].
        CREATE_QP = 0x81b0_e048,
        /// [`UserModifyQp`]. A Q_Key with its top bit set needs an administrator.
        MODIFY_QP = 0x81b0_e04c,
        /// [`UserConnectQp`].
        CONNECT_QP = 0x81b0_e050,
        /// [`UserObject`].
        RESET_QP = 0x81b0_e054,
        /// [`UserObject`] gives [`QpState`].
        QUERY_QP = 0x81b0_e058,
        /// [`UserAttach`]: has a UD QP receive a group's packets.
        ATTACH = 0x81b0_e05c,
        /// [`UserAttach`]: undoes that.
        DETACH = 0x81b0_e060,
        /// [`UserPost`] and its [`UserSend`] requests give [`Posted`].
        POST_SENDS = 0x81b0_e064,
        /// [`UserPost`] and its [`UserDatagram`] requests give [`Posted`].
        POST_DATAGRAMS = 0x81b0_e068,
        /// [`UserPost`] and its [`UserReceive`] requests give [`Posted`], on a QP or an SRQ.
        POST_RECEIVES = 0x81b0_e06c,
        /// [`UserQueryPath`] gives the [`UserObject`] that is the source of its one event.
        QUERY_PATH = 0x81b0_e070,
        /// [`UserGroup`] gives the [`UserObject`] that is the source of its one event.
        QUERY_GROUP = 0x81b0_e074,
        /// [`UserGroup`] gives the [`UserObject`] of a membership, whose one event has the outcome.
        /// An open has one membership for each group and port.
        JOIN = 0x81b0_e078,
        /// [`UserListen`] gives the [`UserObject`] of a listener.
        LISTEN = 0x81b0_e07c,
        /// [`UserConnect`] and its private data give the [`UserObject`] of a connection.
        CONNECT = 0x81b0_e080,
        /// [`UserAccept`] and its private data give the [`UserObject`] of a connection. It takes the
        /// QP from Init to Ready to Send, and uses up the request.
        ACCEPT = 0x81b0_e084,
        /// [`UserObject`] and private data: after a reply, takes the connection's QP from Init to Ready
        /// to Send and confirms.
        ESTABLISH = 0x81b0_e088,
        /// [`UserReject`] and its private data: refuses a request, which it uses up, or a reply.
        REJECT = 0x81b0_e08c,
        /// [`UserObject`]: ends a connection, which still gets its last event.
        DISCONNECT = 0x81b0_e090,
        /// [`UserObject`] gives [`ConnectionInfo`].
        QUERY_CONNECTION = 0x81b0_e094,
        /// [`UserMad`] and its bytes give the [`UserObject`] that is the source of its one event.
        /// Administrators only.
        SEND_MAD = 0x81b0_e098,
        /// [`UserServe`] gives the [`UserObject`] of an agent. Administrators only.
        SERVE_CLASS = 0x81b0_e09c,
        /// Gives [`UserPartitions`].
        QUERY_PARTITIONS = 0x81b0_e0a0,
        /// [`UserPartition`]. Administrators only.
        SET_PARTITION = 0x81b0_e0a4,
        /// Starts a sweep for I/O units, unless the setting `IocPollInterval` is 0. Administrators
        /// only.
        RESCAN = 0x81b0_e0a8,
    }
}
