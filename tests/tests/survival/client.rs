//! A client on the first port's child. It connects to its own port through the connection manager
//! and sends messages until that fails, and then begins again.

#![expect(unsafe_code, reason = "the client calls into mapped drivers")]

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    mem::MaybeUninit,
    rc::Rc,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, ensure};
use ibbus::{Edge, Status, upper::*, verbs::*};
use ribs_sim_kernel::{DeviceChange, Kernel, Machine};
use ribs_tests::client::{Peer, Port, is_passive, passive};

/// Locally administered.
const SERVICE_ID: u64 = 0x0200_0000_0000_0001;
const PATIENCE: Patience = Patience { timeout_ms: 500, retries: 3 };
const BEAT: Duration = Duration::from_millis(100);
const BEATS_TO_WAIT: usize = 30;

#[derive(Default)]
pub struct Client {
    /// Setting it ends the current attempt, and keeps the client from the next.
    pub is_held: Cell<bool>,
    /// How many have arrived intact.
    pub messages: Cell<u64>,
    /// What ended each attempt, where that was a status.
    pub failures: RefCell<Vec<Status>>,
    is_stopping: Cell<bool>,
}

#[derive(Default)]
struct News {
    path: Option<ibbus::Result<Path>>,
    request: Option<Incoming>,
    is_answered: bool,
}

#[derive(Clone, Default)]
struct Mailbox(Arc<Mutex<News>>);

impl Handler for Mailbox {
    fn path(&self, _: u64, path: ibbus::Result<&Path>) {
        self.0.lock().unwrap().path = Some(path.copied());
    }

    fn incoming(&self, _: u64, request: Incoming) {
        let earlier = self.0.lock().unwrap().request.replace(request);
        drop(earlier);
    }

    fn connection(&self, _: u64, event: ConnectionEvent<'_>) {
        self.0.lock().unwrap().is_answered |= matches!(event, ConnectionEvent::Replied(_));
    }
}

impl Client {
    /// It runs from each start of its device until that is about to stop, as a driver would.
    pub fn attach(machine: &Machine) -> Rc<Self> {
        let (client, thread) = (Rc::new(Self::default()), Cell::new(None));
        let observed = client.clone();
        machine.observe_devices(move |k, device, change| {
            if !device.ends_with("Port1") {
                return;
            }
            observed.is_stopping.set(change == DeviceChange::Stopping);
            thread.take().into_iter().for_each(|thread| k.join(thread));
            if change == DeviceChange::Started {
                let (client, device) = (observed.clone(), device.to_owned());
                thread.set(Some(k.spawn("client", move |k| client.work(k, &device))));
            }
        });
        client
    }

    fn work(&self, k: &Kernel, device: &str) {
        loop {
            k.wait_until("its turn", None, || !self.is_held.get() || self.is_stopping.get());
            if self.is_stopping.get() {
                return;
            }
            let Err(error) = self.attempt(k, device);
            self.failures.borrow_mut().extend(error.downcast_ref::<Status>());
            _ = self.rest(k);
        }
    }

    fn rest(&self, k: &Kernel) -> Result<()> {
        let must_end = || self.is_held.get() || self.is_stopping.get();
        ensure!(!k.wait_until("a beat", Some(BEAT), must_end), "the attempt is ended");
        Ok(())
    }

    fn wait<T>(&self, k: &Kernel, mut probe: impl FnMut() -> Option<T>) -> Result<T> {
        k.sleep(Duration::from_millis(1));
        for _ in 0..BEATS_TO_WAIT {
            match probe() {
                Some(found) => return Ok(found),
                None => self.rest(k)?,
            }
        }
        Err(Status::TIMEOUT.into())
    }

    fn attempt(&self, k: &Kernel, device: &str) -> Result<Infallible> {
        let (mut table, mailbox, passive) = (MaybeUninit::uninit(), Mailbox::default(), &passive());
        k.query_interface(device, AlInterface::GUID.to_u128(), AlInterface::VERSION, &mut table)?;
        // SAFETY: the query has succeeded.
        let interface = unsafe { Interface::new(table.assume_init(), is_passive) }?;
        let (port, pkey, kind) = (interface.port(), interface.pkey(), QpKind::RC);
        let (client, news) =
            (interface.open(passive, mailbox.clone())?, || mailbox.0.lock().unwrap());
        let own = self
            .wait(k, || client.query_port(port).ok().filter(|it| it.state == PortState::ACTIVE))?;
        let edge = Port { interface, client, news: Default::default(), lid: own.lid, code: 0 };

        let service = ListenRequest { service_id: SERVICE_ID, port, pkey, kind, backlog: 1 };
        let _listener = edge.client.listen(0, &service)?;
        let question =
            PathRequest { port, pkey, dgid: own.gid, patience: PATIENCE, ..Default::default() };
        edge.client.query_path(1, &question)?;
        let path = self.wait(k, || news().path.take())??;
        let mut from = Peer::new(&edge, kind, Peer::CAPACITY)?;
        let mut to = Peer::new(&edge, kind, Peer::CAPACITY)?;
        let (offer, patience) = (Offer::default(), PATIENCE);
        let request = ConnectRequest {
            service_id: SERVICE_ID,
            ip: None,
            offer,
            path,
            patience,
            kind,
            retry_count: 3,
        };
        let active = edge.client.connect(passive, 2, from.qp, &request)?;
        let incoming = self.wait(k, || news().request.take())?;
        let _passive = incoming.accept(passive, 3, to.qp, &Offer::default())?;
        self.wait(k, || news().is_answered.then_some(()))?;
        active.establish(passive, &[])?;

        loop {
            let (sent, mut received) = (k.now().as_nanos().to_le_bytes(), [0; 16]);
            from.buffer.write(0, &sent)?;
            to.receives.receive(0, &[to.region.span(0..sent.len())?])?;
            from.sends.submit(&[Work::send(0, &[from.region.span(0..sent.len())?])]).status.ok()?;
            for cq in [&mut from.send_cq, &mut to.receive_cq] {
                let done =
                    self.wait(k, || cq.poll(&mut [Completion::default()]).first().copied())?;
                ensure!(done.status == CompletionStatus::SUCCESS, "{:?}", done.status);
            }
            to.buffer.read(0, &mut received)?;
            assert_eq!(received, sent);
            self.messages.update(|count| count + 1);
            self.rest(k)?;
        }
    }
}
