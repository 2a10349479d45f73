//! An HCA, its ports, and the subnet administrator.

use std::{sync::Arc, time::Duration};

use ibbus::{
    Event,
    upper::{Group, GroupRequest, Path, PathRequest, PkeyEntry, PortAttributes},
    user::*,
    verbs::HcaAttributes,
};

use crate::{
    Error, Result, Status,
    channel::Channel,
    open::{Object, Open, parse},
    system::{self, Permit, System},
};

/// An open HCA. It belongs to this process.
#[derive(Clone)]
pub struct Adapter(pub(crate) Arc<Open>);

impl Adapter {
    /// The numbers of the HCAs that are started. An HCA gets the lowest free one when it starts.
    pub fn list() -> Vec<u32> {
        Self::list_on(&*system::native())
    }

    #[doc(hidden)]
    pub fn list_on(system: &dyn System) -> Vec<u32> {
        let is_absent =
            |number| matches!(system.open(&Open::path(number), Permit(())), Err(Error::NoAdapter));
        (0..USER_MAX_ADAPTERS).filter(|&number| !is_absent(number)).collect()
    }

    /// Opens the HCA with this number.
    pub fn open(number: u32) -> Result<Self> {
        Self::open_on(system::native(), number)
    }

    #[doc(hidden)]
    pub fn open_on(system: Arc<dyn System>, number: u32) -> Result<Self> {
        Open::new(system, number).map(Arc::new).map(Self)
    }

    /// As it was opened.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// Its identity and limits.
    pub fn attributes(&self) -> &HcaAttributes {
        &self.0.opened.attributes
    }

    /// Whether raw MADs, privileged Q_Keys and configuration are allowed.
    pub fn is_administrator(&self) -> bool {
        self.0.opened.administrator
    }

    /// Whether posting and polling make no system call. That takes a card, and either an
    /// administrator or the HCA's setting `UserMappings`.
    pub fn bypasses_kernel(&self) -> bool {
        self.0.opened.queue_format != 0
    }

    /// How many bytes this process's regions and queues may take on the HCA.
    pub fn memory_limit(&self) -> u64 {
        self.0.opened.memory_limit
    }

    /// A port, from 1, as ibbus last saw it.
    pub fn query_port(&self, port: u16) -> Result<PortAttributes> {
        self.0.call(Ioctl::QUERY_PORT, &UserPort { port, pkey: 0 })
    }

    /// Finds a partition in a port's table, preferring full membership; or [`Status::NOT_FOUND`].
    pub fn find_pkey(&self, port: u16, pkey: u16) -> Result<PkeyEntry> {
        self.0.call(Ioctl::FIND_PKEY, &UserPort { port, pkey })
    }

    /// Asks a port's own agents. The answer is in network order, and is followed by zeros. `block`
    /// chooses the part of a table.
    pub fn query_attribute(
        &self,
        port: u16,
        attribute: LocalAttribute,
        block: u16,
    ) -> Result<[u8; 64]> {
        let question = UserAttribute { port, attribute, block, reserved: 0 };
        self.0.call(Ioctl::QUERY_ATTRIBUTE, &question).map(|UserAttributeData { bytes }| bytes)
    }

    /// Asks the subnet administrator for a path, and waits for the answer.
    pub fn query_path(&self, &request: &PathRequest) -> Result<Path> {
        let channel = Channel::new(&self.0)?;
        let question = UserQueryPath { channel: channel.handle(), request };
        self.0.call::<UserObject>(Ioctl::QUERY_PATH, &question)?;
        channel.answer()
    }

    /// Asks for a group's parameters without joining it, and waits for the answer.
    pub fn query_group(&self, request: &GroupRequest<'_>) -> Result<Group> {
        let channel = Channel::new(&self.0)?;
        self.0.call::<UserObject>(Ioctl::QUERY_GROUP, &group(&channel, request))?;
        channel.answer()
    }

    /// Has the port join a group, and waits for the answer. [`Status::BUSY`] if this open has a
    /// membership of it already: after a change of the subnet, drop that and join again.
    pub fn join(&self, request: &GroupRequest<'_>) -> Result<Membership> {
        let channel = Channel::new(&self.0)?;
        let object = Object::create(&self.0, Ioctl::JOIN, &group(&channel, request), &[])?;
        Ok(Membership { group: channel.answer()?, _object: object, _channel: channel })
    }

    /// Starts collecting the events of the HCA, its ports and this open's queues.
    pub fn watch(&self) -> Result<Watch> {
        let channel = Channel::new(&self.0)?;
        let UserObject { handle } = channel.0.call(Ioctl::WATCH)?;
        Ok(Watch { _object: Object::new(&self.0, handle), channel })
    }

    /// The partitions, other than the default one, in which each port has an IPoIB adapter.
    pub fn partitions(&self) -> Result<Vec<u16>> {
        let UserPartitions { count, pkeys } = self.0.call(Ioctl::QUERY_PARTITIONS, &())?;
        Ok(pkeys.into_iter().take(count as usize).collect())
    }

    /// Adds or removes the IPoIB adapters of a partition, for good. Administrators only.
    pub fn set_partition(&self, pkey: u16, present: bool) -> Result {
        self.0.call(Ioctl::SET_PARTITION, &UserPartition { pkey, present, reserved: 0 })
    }

    /// Starts a sweep for I/O units. Administrators only.
    pub fn rescan(&self) -> Result {
        self.0.call(Ioctl::RESCAN, &())
    }
}

fn group(channel: &Channel, request: &GroupRequest<'_>) -> UserGroup {
    let &GroupRequest { port, pkey, mgid, patience, join_state, create_like } = request;
    let (like, create) = (create_like.copied().unwrap_or_default(), create_like.is_some());
    let (channel, reserved) = (channel.handle(), [0; _]);
    UserGroup { channel, mgid, patience, like, port, pkey, join_state, create, reserved }
}

/// A port's membership of a multicast group, until this is dropped.
#[must_use = "dropping a membership leaves the group"]
pub struct Membership {
    group: Group,
    _object: Object,
    _channel: Channel,
}

impl Membership {
    /// The group's parameters.
    pub fn group(&self) -> &Group {
        &self.group
    }
}

/// The events of an HCA, its ports and one open's queues. A loss of the HCA comes as an error.
pub struct Watch {
    _object: Object,
    channel: Channel,
}

impl Watch {
    /// The next event, unless `timeout` passes first. [`Status::QUEUE_FULL`] means that some were
    /// dropped, as they were not taken in time; later ones still come.
    pub fn next(&self, timeout: Option<Duration>) -> Result<Option<Event>> {
        match self.channel.next(self.channel.deadline(timeout))? {
            Some(it) if it.event.kind == UserEventKind::OVERFLOW => Err(Status::QUEUE_FULL.into()),
            letter => letter.map(|it| parse(&it.data).map(|(event, _)| event)).transpose(),
        }
    }
}
