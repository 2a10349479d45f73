//! Host code as a client of the shipped drivers' upper edge.

#![expect(unsafe_code, reason = "the client calls into mapped drivers")]

mod connected;

use std::{
    mem::MaybeUninit,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use anyhow::{Result, ensure};
use ibbus::{
    Edge, Event, GUID_IB_AL_INTERFACE, Passive,
    upper::{AlInterface, Client, Group, Handler, Interface, PortState},
    verbs::{
        AddressHandle, AddressVector, Completion, Cq, Datagram, DmaBuffer, Pd, Qp, QpCapacity,
        QpChange, QpKind, QpRequest, QpState, Receive, ReceiveQueue, Segment, SendFlags, SendQueue,
    },
};
use ribs_sim::{Card, MachineId, Options, World};
use ribs_sim_hca::{Config, Model};
use ribs_sim_kernel::{Kernel, Machine};

pub use self::connected::Peer;

pub const QKEY: u32 = 0x5678;
/// An [`Endpoint`]'s buffer has a slot of this size for each of its requests.
pub const SLOT: usize = 4096;

/// For code that a [`Lab`] runs, which is at PASSIVE_LEVEL unless it raises the IRQL itself.
pub fn passive() -> Passive {
    // SAFETY: the simulated kernel stops the machine if it is not.
    unsafe { Passive::assume() }
}

/// For [`Interface::new`].
pub fn is_passive() -> bool {
    Kernel::with(Kernel::irql) == 0
}

/// One machine with both kinds of card, or with the software HCA. It has only the HCA package, so
/// that clients have the children to themselves.
pub struct Lab {
    pub world: World,
    pub machine: MachineId,
    /// The Ex and the Lx.
    pub cards: Vec<Card>,
    /// The HCAs' instance paths.
    pub devices: Vec<String>,
}

impl Lab {
    /// Runs until PnP has done what it can. `prepare` sees each card before its driver does.
    pub fn new(
        options: Options,
        adjust: impl Fn(&mut Config),
        prepare: impl Fn(&Machine, &Card),
    ) -> Result<Self> {
        let mut world = crate::world(&[Model::Ex, Model::Lx], options);
        let machine = world.add_machine("lab", &crate::packages()[..1]);
        let (mut cards, mut devices) = (Vec::new(), Vec::new());
        for ca in 0..2 {
            let card = world.plug(machine, ca, &adjust)?;
            prepare(&world[machine], &card);
            devices.push(world.finish(&card.started)?);
            cards.push(card);
        }
        Ok(Self { world, machine, cards, devices })
    }

    pub fn usual() -> Result<Self> {
        Self::new(Options::default(), |_| {}, |_, _| {})
    }

    /// With the software HCA in place of the cards.
    pub fn soft(options: Options) -> Result<Self> {
        let mut world = crate::world(&[], options);
        let machine = world.add_machine("lab", &crate::packages()[..1]);
        let devices = vec![world.add_soft_hca(machine)?];
        Ok(Self { world, machine, cards: Vec::new(), devices })
    }

    /// Runs `body` on a kernel thread.
    pub fn run<T: 'static>(
        &mut self,
        body: impl FnOnce(&Kernel) -> Result<T> + 'static,
    ) -> Result<T> {
        let task = self.world[self.machine].spawn("client", body);
        self.world.finish(&task)?
    }

    /// Drops verbs objects, which takes a kernel thread.
    pub fn dispose(&mut self, objects: impl Sized + 'static) -> Result<()> {
        self.run(move |_| {
            drop(objects);
            Ok(())
        })
    }

    /// Runs `body` with [`Port::open_both`], and then unloads the drivers.
    pub fn test(
        mut self,
        body: impl FnOnce(&Kernel, [Port; 2]) -> Result<()> + 'static,
    ) -> Result<()> {
        self.run(|k| body(k, Port::open_both(k)?))?;
        self.world.unload()
    }
}

/// What the access layer has told a client.
#[derive(Clone, Default)]
pub struct News {
    pub events: Arc<Mutex<Vec<Event>>>,
    pub group: Arc<Mutex<Option<ibbus::Result<Group>>>>,
}

impl Handler for News {
    fn event(&self, event: Event) {
        self.events.lock().unwrap().push(event);
    }

    fn group(&self, _: u64, group: ibbus::Result<&Group>) {
        *self.group.lock().unwrap() = Some(group.copied());
    }
}

/// An Active port.
pub struct Port {
    pub interface: Interface,
    pub client: Client,
    pub news: News,
    pub lid: u16,
    /// An address in the HCA driver's code.
    pub code: usize,
}

impl Port {
    /// The first port of each of a [`Lab`]'s cards, or both ports of its software HCA.
    pub fn open_both(k: &Kernel) -> Result<[Self; 2]> {
        let devices = k.devices();
        let children: Vec<_> = devices.with_id(r"RIBS\IPoIB").collect();
        let ([first, _, last] | [first, last]) = children[..] else {
            anyhow::bail!("expected two or three ports in\n{devices}")
        };
        Ok([Self::open(k, &first.instance_path)?, Self::open(k, &last.instance_path)?])
    }

    pub fn open(k: &Kernel, child: &str) -> Result<Self> {
        let mut table = MaybeUninit::<AlInterface>::uninit();
        k.query_interface(child, GUID_IB_AL_INTERFACE.to_u128(), AlInterface::VERSION, &mut table)?;
        // SAFETY: the query has succeeded.
        let (code, interface) = unsafe {
            let table = table.assume_init();
            ((*table.verbs).poll_cq as usize, Interface::new(table, is_passive)?)
        };
        let news = News::default();
        let client = interface.open(&passive(), news.clone())?;
        for _ in 0..1000 {
            let port = client.query_port(interface.port())?;
            if port.state == PortState::ACTIVE {
                return Ok(Self { interface, client, news, lid: port.lid, code });
            }
            k.sleep(Duration::from_millis(20));
        }
        anyhow::bail!("the port of {child} did not become Active")
    }
}

/// A UD QP that is ready to send, with all that it needs.
pub struct Endpoint {
    pub sends: SendQueue,
    pub receives: ReceiveQueue,
    pub qp: Qp,
    pub send_cq: Cq,
    pub receive_cq: Cq,
    /// How often either CQ's handler has been called.
    pub notified: Arc<AtomicU32>,
    pub pd: Pd,
    pub buffer: DmaBuffer,
    port: u16,
    lid: u16,
}

/// The way from one [`Endpoint`] to another, or to a group.
pub struct Route {
    pub address: AddressHandle,
    pub qpn: u32,
}

impl Route {
    /// A signaled send.
    pub fn datagram<'a>(&'a self, id: u64, segments: &'a [Segment]) -> Datagram<'a> {
        let (address, flags) = (&self.address, SendFlags::SIGNALED);
        Datagram {
            id,
            segments: segments.into(),
            address,
            qpn: self.qpn,
            qkey: QKEY,
            flags,
            immediate: 0,
        }
    }
}

impl Endpoint {
    pub fn new(port: &Port, depth: u32, segments: u32) -> Result<Self> {
        let (hca, passive) = (port.interface.hca(), &passive());
        let notified = Arc::new(AtomicU32::new(0));
        let cq = || {
            let notified = notified.clone();
            hca.create_cq(passive, depth, move || _ = notified.fetch_add(1, Ordering::Relaxed))
        };
        let (send_cq, receive_cq, pd) = (cq()?, cq()?, hca.alloc_pd(passive)?);
        let capacity = QpCapacity {
            sends: depth,
            receives: depth,
            send_segments: segments,
            receive_segments: segments,
            inline_bytes: 0,
        };
        let (port, lid) = (port.interface.port(), port.lid);
        let request = QpRequest { kind: QpKind::UD, port, capacity };
        let (qp, sends, receives) = pd.create_qp(passive, &send_cq, &receive_cq, &request)?;
        let buffer = hca.alloc_dma(passive, depth as usize * SLOT)?;
        let endpoint =
            Self { sends, receives, qp, send_cq, receive_cq, notified, pd, buffer, port, lid };
        for state in [QpState::INIT, QpState::READY_TO_RECEIVE, QpState::READY_TO_SEND] {
            endpoint.enter(state)?;
        }
        Ok(endpoint)
    }

    pub fn enter(&self, state: QpState) -> ibbus::Result {
        self.qp.modify(&passive(), &QpChange { state, pkey_index: 0, qkey: QKEY })
    }

    pub fn route_to(&self, peer: &Self) -> Result<Route> {
        let vector = AddressVector { port: self.port, dlid: peer.lid, ..AddressVector::default() };
        Ok(Route { address: self.pd.make_address(&vector)?, qpn: peer.qp.info().number })
    }

    /// Part of the buffer, under the domain's own key.
    pub fn segment(&self, offset: usize, length: usize) -> Segment {
        let address = self.buffer.addresses().device + offset as u64;
        Segment { address, length: length as u32, key: self.pd.local_key() }
    }

    /// Segments must be in memory that outlives the QP, or be meant to fail.
    pub fn send(&mut self, sends: &[Datagram<'_>]) -> ibbus::Result {
        // SAFETY: the simulated kernel stops the machine at DMA to memory that is not mapped.
        unsafe { self.sends.post_datagrams(sends) }.status.ok()
    }

    /// As for [`Self::send`].
    pub fn receive(&mut self, id: u64, segments: &[Segment]) -> ibbus::Result {
        // SAFETY: as in `send`.
        unsafe { self.receives.post(&[Receive { id, segments: segments.into() }]) }.status.ok()
    }

    pub fn read(&self, offset: usize, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.buffer.read(offset, &mut bytes)?;
        Ok(bytes)
    }
}

/// Gives the cards time to finish all that has been posted.
pub fn settle(k: &Kernel) {
    k.sleep(Duration::from_millis(2));
}

/// Waits for exactly `count` completions.
pub fn completions(k: &Kernel, cq: &mut Cq, count: usize) -> Result<Vec<Completion>> {
    let (mut found, deadline) = (Vec::new(), k.now() + Duration::from_secs(5));
    loop {
        settle(k);
        found.extend(cq.poll(&mut vec![Completion::default(); count + 1]));
        if found.len() >= count || k.now() > deadline {
            break;
        }
    }
    ensure!(found.len() == count, "expected {count} completions, and got {found:#?}");
    Ok(found)
}
