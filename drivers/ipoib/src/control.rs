//! The adapter's thread, which follows the port and the broadcast group and makes the queues.

use core::{sync::atomic::Ordering, time::Duration};

use ibbus::{
    Status,
    upper::{self, Client, Group, GroupRequest, JoinState, PortAttributes},
    verbs::{Pd, Qp, QpChange, QpKind, QpRequest, QpState},
};
use ribs_ipoib::{Attachment, Link, Outage, Request};
use ribs_wdm::{Dispatch, Passive, info, time, warn};
use ribs_wire::{Gid, ipoib::Mac};
use triomphe::Arc;

use crate::{
    complaints::Complaints,
    connector::{Base, Connector},
    multicast,
    port::{Listener, Port},
    settings::{Settings, Sizes},
    state::{Queues, State},
    watchdog::Watchdog,
};

/// Of requests about the broadcast group. No other request has it.
pub const BROADCAST_TOKEN: u64 = u64::MAX;

/// A port is without a link, and then without a subnet manager, at every start. It is worth a warning
/// only if that lasts this long.
const GRACE: Duration = Duration::from_secs(20);

/// Where on the fabric the port is.
#[derive(Clone, Copy, Default, PartialEq)]
struct Place {
    port: PortAttributes,
    pkey_index: u16,
}

/// The thread's share of the HCA's objects. They outlast the link, so that the QPN stays the same.
struct Endpoint {
    /// In connected mode.
    connector: Option<Connector>,
    qp: Qp,
    pd: Pd,
    pkey_index: u16,
    qkey: u32,
    /// The MLID under which the QP is attached to the group.
    attached: Option<u16>,
}

pub struct Control {
    port: Arc<Port>,
    listener: Listener,
    edge: upper::Interface,
    settings: Settings,
    sizes: Sizes,
    mac: Mac,
    mgid: Gid,
    link: Link,
    /// As last read.
    latest: Place,
    /// As it was at the last join. A move takes effect when the group can carry the news of it.
    place: Place,
    endpoint: Option<Endpoint>,
    /// What the data path, NDIS and the log were last told.
    reported: Option<Result<(Group, Place), Outage>>,
    /// When the reported outage will have used up its grace.
    warning_due: Option<Duration>,
    watchdog: Watchdog,
    /// NDIS may think that the link is up.
    seems_up: bool,
}

impl Control {
    pub fn new(
        listener: Listener,
        edge: upper::Interface,
        settings: Settings,
        sizes: Sizes,
        mac: Mac,
    ) -> Self {
        Self {
            mgid: Gid::ipoib_broadcast(edge.pkey()),
            port: listener.port.clone(),
            listener,
            edge,
            settings,
            sizes,
            mac,
            link: Link::default(),
            latest: Place::default(),
            place: Place::default(),
            endpoint: None,
            reported: None,
            warning_due: None,
            watchdog: Watchdog::default(),
            seems_up: false,
        }
    }

    /// Returns once the port is stopped, without waiting for the fabric.
    pub fn run(&mut self, passive: &Passive) {
        while self.port.park(passive) {
            self.serve(passive);
            self.destroy_queues(passive);
            self.port.with(|state, _| state.client.as_ref().map(|it| it.cancel(BROADCAST_TOKEN)));
            self.link.port_changed(Err(Outage::NoLink), false);
            // After a sleep NDIS knows nothing of the link.
            (self.reported, self.seems_up) = (None, true);
        }
        drop(self.port.with(|state, _| state.client.take()));
    }

    /// Returns once the port is stopped or asleep.
    fn serve(&mut self, passive: &Passive) {
        while let Some(Some(mail)) =
            self.port.with(|state, _| state.is_active().then(|| state.mail.collect()))
        {
            if mail.overloaded {
                let port = &self.port;
                Dispatch::raise(|dispatch| port.poll(dispatch, true));
            }
            let now = time::now();
            if let Some(answer) = mail.group {
                if answer.is_ok() {
                    self.place = self.latest;
                    self.port.with(|state, _| state.interface.groups.rejoin());
                }
                self.link.answered(answer, now);
            }
            let stalled = self.watchdog.look(&self.port, &mail, now);
            if let Some(status) = mail.failure.or(stalled.then_some(Status::TIMEOUT)) {
                self.fail(passive, status, now);
            }
            if mail.port_changed {
                self.read_port();
            }
            if let Err(status) =
                self.follow_link(passive).and_then(|()| self.tend_connections(passive, now))
            {
                self.fail(passive, status, now);
                continue;
            }
            self.ask(now);
            self.warn_of_outage(now);
            let watch = self.endpoint.as_ref().map(|_| self.watchdog.deadline());
            let groups = self.tend_groups(passive, now);
            match [self.link.deadline(), self.warning_due, watch, groups]
                .into_iter()
                .flatten()
                .min()
            {
                Some(deadline) => {
                    _ = self.port.wake.wait_for(passive, deadline.saturating_sub(now))
                }
                None => self.port.wake.wait(passive),
            }
        }
    }

    #[inline(never)]
    fn warn_of_outage(&mut self, now: Duration) {
        if let (Some(_), Some(Err(outage))) =
            (self.warning_due.take_if(|due| *due <= now), self.reported)
        {
            warn!("port {} ({}): still disconnected: {outage}", self.edge.port(), self.mac);
        }
    }

    /// NDIS takes no news during a halt or a sleep.
    fn may_indicate(&self) -> bool {
        self.port.with(|state, _| state.is_active()) == Some(true)
    }

    fn indicate_link(&mut self, speed: Option<u64>) {
        if (self.seems_up || speed.is_some()) && self.may_indicate() {
            self.seems_up = speed.is_some();
            self.port.adapter().indicate_link(speed);
        }
    }

    fn indicate_mtu(&self, passive: &Passive, group: u16) {
        let mtu = self.settings.mtu(group);
        if self.may_indicate() && self.port.mtu.swap(mtu, Ordering::Relaxed) != mtu {
            self.port.adapter().indicate_mtu(passive, mtu);
        }
    }

    fn client<R>(&self, call: impl FnOnce(&Client) -> ibbus::Result<R> + Send) -> ibbus::Result<R> {
        self.port.with(|state, _| call(state.client()?)).unwrap_or(Err(Status::LOST))
    }

    #[inline(never)]
    fn read_port(&mut self) {
        let (number, pkey) = (self.edge.port(), self.edge.pkey());
        let found = self.client(|client| {
            client.cancel(BROADCAST_TOKEN);
            Ok((client.query_port(number)?, client.find_pkey(number, pkey).ok()))
        });
        if let Ok((port, Some(entry))) = found {
            self.latest = Place { port, pkey_index: entry.index };
        }
        let in_partition = matches!(found, Ok((_, Some(_))));
        self.link.port_changed(found.map(|(port, _)| port).map_err(Outage::Hca), in_partition);
    }

    fn broadcast_request(&self) -> GroupRequest<'static> {
        GroupRequest {
            port: self.edge.port(),
            pkey: self.edge.pkey(),
            mgid: self.mgid.0,
            patience: self.settings.patience,
            join_state: JoinState::FULL,
            create_like: None,
        }
    }

    /// Returns when to do so again.
    #[inline(never)]
    fn tend_groups(&self, passive: &Passive, now: Duration) -> Option<Duration> {
        let qp = self.endpoint.as_ref().map(|endpoint| &endpoint.qp);
        let (request, broadcast) = (self.broadcast_request(), self.link.state().ok());
        let next = multicast::tend(passive, &self.port, qp, (&request, broadcast.as_ref()), now);
        if self.port.with(|state, _| state.interface.has_notices())? {
            self.listener.poll_soon();
        }
        next
    }

    #[inline(never)]
    fn tend_connections(&mut self, passive: &Passive, now: Duration) -> ibbus::Result {
        let Some(Endpoint { connector: Some(connector), .. }) = &mut self.endpoint else {
            return Ok(());
        };
        connector.tend(passive, now)?;
        if self.port.with(|state, _| state.interface.connections.is_flushing()) == Some(true) {
            self.listener.poll_soon();
        }
        Ok(())
    }

    /// Makes the request that is due. A refusal is an answer like any other.
    fn ask(&mut self, now: Duration) {
        let Some(kind) = self.link.request(now) else { return };
        let request = self.broadcast_request();
        let asked = self.client(|client| match kind {
            Request::Join => client.join(BROADCAST_TOKEN, &request),
            Request::Query => client.query_group(BROADCAST_TOKEN, &request),
        });
        if let Err(status) = asked {
            self.port.with(|state, _| state.mail.post().group = Some(Err(status)));
        }
    }

    fn fail(&mut self, passive: &Passive, status: Status, now: Duration) {
        self.link.failed(status, now);
        if self.endpoint.is_some() {
            // An HCA that has stopped interrupting takes seconds to give its queues back, which
            // neither the news nor the sends that it has finished should wait for.
            _ = self.follow_link(passive);
            self.port.with(State::drain);
        }
        self.destroy_queues(passive);
    }

    /// Brings the data path, NDIS and the log in line with the link.
    #[inline(never)]
    fn follow_link(&mut self, passive: &Passive) -> ibbus::Result {
        let state = self.link.state().map(|group| (group, self.place));
        if self.reported == Some(state) {
            return Ok(());
        }
        let (number, mac, mgid) = (self.edge.port(), self.mac, self.mgid);
        let is_usual = matches!(state, Err(Outage::NoLink | Outage::NoSubnetManager));
        let has_dropped = is_usual && matches!(self.reported, Some(Ok(_)));
        self.warning_due = (is_usual && !has_dropped).then(|| time::now().saturating_add(GRACE));
        match state {
            Ok((group, Place { port, .. })) => {
                let qpn = self.bring_up(passive, &group)?;
                let (lid, mtu) = (port.lid, group.path.mtu);
                info!("port {number} ({mac}): joined {mgid} as LID {lid}, QPN {qpn:#x}, MTU {mtu}");
                self.indicate_mtu(passive, mtu);
                self.indicate_link(Some(u64::from(port.rate) * 1_000_000));
            }
            Err(outage) => {
                self.bring_down();
                match outage {
                    Outage::Joining => {}
                    _ if has_dropped => {
                        warn!(
                            "port {number} ({mac}): disconnected: the link went down; check the cable"
                        );
                    }
                    // The HCA's own driver logs why it was lost.
                    Outage::NoLink | Outage::NoSubnetManager | Outage::Hca(Status::LOST) => {
                        info!("port {number} ({mac}): disconnected: {outage}");
                    }
                    _ => warn!("port {number} ({mac}): disconnected: {outage}"),
                }
                if matches!(outage, Outage::GroupTooFast { .. } | Outage::GroupMtuTooLarge { .. }) {
                    // A lenient subnet manager may have let the port in.
                    _ = self.client(|client| client.leave(number, &mgid.0));
                }
                self.indicate_link(None);
            }
        }
        self.reported = Some(state);
        Ok(())
    }

    /// Returns the QPN.
    fn bring_up(&mut self, passive: &Passive, group: &Group) -> ibbus::Result<u32> {
        let keys = (self.place.pkey_index, group.qkey);
        if self.endpoint.as_ref().is_none_or(|old| (old.pkey_index, old.qkey) != keys) {
            self.destroy_queues(passive);
            self.create_queues(passive, group.qkey)?;
        }
        let Endpoint { qp, pd, attached, .. } = self.endpoint.as_mut().ok_or(Status::LOST)?;
        let mlid = group.path.address.dlid;
        if let Some(old) = attached.take_if(|old| *old != mlid) {
            qp.detach(passive, &self.mgid.0, old)?;
        }
        if attached.is_none() {
            qp.attach(passive, &self.mgid.0, mlid)?;
            *attached = Some(mlid);
        }
        let attachment = Attachment {
            gid: Gid(self.place.port.gid),
            lid: self.place.port.lid,
            qpn: qp.info().number,
            broadcast: pd.make_address(&group.path.address)?,
            mtu: group.path.mtu,
        };
        let number = self.edge.port();
        self.port.with(|state, done| {
            state.interface.attach(attachment, time::now());
            (state.link_up, state.complaints) = (true, Complaints::new(number));
            state.transmit(done);
        });
        Ok(attachment.qpn)
    }

    fn bring_down(&self) {
        self.port.with(|state, done| {
            state.interface.detach();
            state.link_up = false;
            state.transmit(done);
        });
    }

    #[inline(never)]
    fn create_queues(&mut self, passive: &Passive, qkey: u32) -> ibbus::Result {
        let (hca, pkey_index) = (self.edge.hca(), self.place.pkey_index);
        let Sizes { datagram: capacity, connected_receives, .. } = self.sizes;
        let depth = capacity.sends + capacity.receives + connected_receives;
        let listener = self.listener.clone();
        let pd = hca.alloc_pd(passive)?;
        let cq = hca.create_cq(passive, depth, move || listener.poll_soon())?;
        let request = QpRequest { kind: QpKind::UD, port: self.edge.port(), capacity };
        let (qp, sends, receives) = pd.create_qp(passive, &cq, &cq, &request)?;
        for state in [QpState::INIT, QpState::READY_TO_RECEIVE, QpState::READY_TO_SEND] {
            qp.modify(passive, &QpChange { state, pkey_index, qkey })?;
        }

        let qpn = qp.info().number;
        let base = Base { pd: pd.clone(), cq: cq.clone(), qpn, pkey_index };
        let connector = (self.sizes.connections > 0)
            .then(|| Connector::new(passive, &self.port, &self.edge, base, &self.sizes))
            .transpose()?;
        let queues = Queues { sends, receives, cq, pd: pd.clone(), qpn, qkey };
        self.endpoint = Some(Endpoint { connector, qp, pd, pkey_index, qkey, attached: None });
        self.port.with(|state, _| {
            state.queues = Some(queues);
            state.replenish();
        });
        self.listener.poll_soon();
        Ok(())
    }

    fn destroy_queues(&mut self, _: &Passive) {
        self.bring_down();
        drop(self.port.with(|state, _| state.queues.take()));
        self.endpoint = None;
        // Only now has the HCA stopped reading and writing.
        self.port.with(State::reclaim);
    }
}
