//! What a handle can name, and how any object is made and destroyed.

use alloc::{boxed::Box, vec::Vec};

use ibbus::{
    Gid, Passive, Result, Status,
    upper::{Connection, Incoming, Listener},
    verbs::{Cq, MemoryRegion, Pd, Qp, QpKind, ReceiveQueue, SendQueue, Srq},
};

use crate::{Charge, Host, Resource, Session, mailbox::Source, require};

pub enum Object<H: Host> {
    Channel,
    Watch,
    Pd(Pd),
    /// The region goes before the memory is unlocked.
    Region {
        _region: MemoryRegion,
        _locked: Option<H::Locked>,
    },
    Cq(Cq),
    Srq(SharedQueue),
    Qp(QueuePair),
    Membership {
        port: u16,
        mgid: Gid,
    },
    Listener {
        _listener: Listener,
    },
    Request(Box<Incoming>),
    Connection(Connection),
    Agent,
}

pub struct SharedQueue {
    pub srq: Srq,
    pub receives: ReceiveQueue,
    pub pd: Pd,
}

pub struct QueuePair {
    pub qp: Qp,
    pub kind: QpKind,
    pub port: u16,
    pub sends: SendQueue,
    /// `None` with an SRQ.
    pub receives: Option<ReceiveQueue>,
    pub pd: Pd,
    pub groups: Vec<(Gid, [Charge; 2])>,
}

/// Defines methods that give an object as one kind.
macro_rules! kinds {
    ($($name:ident($($mutable:tt)?): $variant:ident($type:ty);)+) => {
        impl<H: Host> Object<H> {$(
            pub fn $name(&$($mutable)? self) -> Result<&$($mutable)? $type> {
                if let Self::$variant(it) = self { Ok(it) } else { Err(Status::INVALID_HANDLE) }
            }
        )+}
    };
}

kinds! {
    pd(): Pd(Pd);
    cq(): Cq(Cq);
    cq_mut(mut): Cq(Cq);
    srq(): Srq(SharedQueue);
    qp(): Qp(QueuePair);
    qp_mut(mut): Qp(QueuePair);
    request(): Request(Incoming);
    connection(): Connection(Connection);
}

pub struct Entry<H: Host> {
    pub object: Object<H>,
    /// The handles of what it was made from, its channel last; zero for none.
    parents: [u64; 5],
    /// How often it is another's parent.
    pub users: u32,
    _charges: [Option<Charge>; 2],
}

/// What a new object takes.
pub struct Plan {
    pub resource: Resource,
    /// What it takes besides one of `resource`.
    pub extra: Option<Charge>,
    pub parents: [u64; 4],
    pub channel: Option<(u64, Source)>,
}

impl Plan {
    pub fn of(resource: Resource) -> Self {
        Self { resource, extra: None, parents: [0; _], channel: None }
    }

    /// For an object that has events.
    pub fn heard_on(resource: Resource, channel: u64) -> Self {
        Self { channel: Some((channel, Source::Object)), ..Self::of(resource) }
    }
}

impl<H: Host> Session<H> {
    pub(crate) fn get(&self, handle: u64) -> Result<&Object<H>> {
        self.objects.get(handle).map(|entry| &entry.object)
    }

    pub(crate) fn get_mut(&mut self, handle: u64) -> Result<&mut Object<H>> {
        self.objects.get_mut(handle).map(|entry| &mut entry.object)
    }

    pub(crate) fn charge(&self, resource: Resource, amount: u64) -> Result<Charge> {
        Charge::new(self.host.account(), resource, amount)
    }

    /// Gives `make` the handle of a new object, whose events already have their way. `make` adds
    /// and removes no handle, and fails in nothing after it has mapped memory.
    #[inline(always)]
    pub(crate) fn create<R>(
        &mut self,
        _: &Passive,
        plan: Plan,
        make: impl FnOnce(&mut Self, u64) -> Result<(Object<H>, R)>,
    ) -> Result<R> {
        let (handle, parents, charges) = self.prepare(plan)?;
        match make(self, handle) {
            Ok((object, reply)) => {
                self.insert(handle, Entry { object, parents, users: 0, _charges: charges });
                Ok(reply)
            }
            Err(status) => {
                self.host.mailbox(|mailbox| mailbox.forget(handle));
                Err(status)
            }
        }
    }

    #[inline(never)]
    fn prepare(&mut self, plan: Plan) -> Result<(u64, [u64; 5], [Option<Charge>; 2])> {
        let Plan { resource, extra, parents: [a, b, c, d], channel } = plan;
        let charges = [Some(self.charge(resource, 1)?), extra];
        let handle = self.objects.reserve()?;
        let parents = [a, b, c, d, channel.as_ref().map_or(0, |(channel, _)| *channel)];
        if let Some((channel, kind)) = channel {
            self.host.mailbox(|mailbox| mailbox.add_route(handle, kind, channel))?;
        }
        Ok((handle, parents, charges))
    }

    #[inline(never)]
    fn insert(&mut self, handle: u64, entry: Entry<H>) {
        self.count_uses(entry.parents, 1);
        self.objects.insert(handle, entry);
    }

    fn count_uses(&mut self, parents: [u64; 5], change: i32) {
        for parent in parents {
            if let Ok(parent) = self.objects.get_mut(parent) {
                parent.users = parent.users.saturating_add_signed(change);
            }
        }
    }

    /// Takes the program's hold off an object, which is destroyed when the result is dropped.
    #[inline(never)]
    pub(crate) fn remove(&mut self, passive: &Passive, handle: u64) -> Result<Object<H>> {
        require(self.objects.get(handle)?.users == 0, Status::BUSY)?;
        let Entry { object, parents, .. } = self.objects.remove(handle)?;
        self.count_uses(parents, -1);
        self.host.mailbox(|mailbox| mailbox.forget(handle));
        match object {
            Object::Channel => self.host.wake(handle, Err(Status::INVALID_HANDLE)),
            Object::Agent => self.client.cancel(handle),
            // A join that failed has left already.
            Object::Membership { port, mgid } => _ = self.client.leave(port, &mgid),
            _ => self.host.unmap(passive, handle),
        }
        Ok(object)
    }
}
