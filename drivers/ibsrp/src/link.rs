//! The way to one target: finding a path, logging in, and beginning again when the channel ends.

use alloc::vec::Vec;
use core::{mem, task::Poll, time::Duration};

use ibbus::{
    Status,
    upper::{ConnectRequest, Connection, IoService, Offer, Path, PathRequest, Patience},
    verbs::{Access, Pd, QpChange, QpKind, QpState},
};
use ribs_srp::{Dialer, Fault, Initiator, Luns, login};
use ribs_wdm::{Dpc, Passive, info, shared, time, warn};
use ribs_wire::{Gid, srp::PortId};
use triomphe::Arc;

use crate::{channel::Channel, control::Site, lender::Lender, mailbox::News, target::Target};

const PATIENCE: Patience = Patience { timeout_ms: 2000, retries: 3 };
/// A target fetches a write's data by this many RDMA reads at once, at most.
const RESPONDER_DEPTH: u8 = 16;
/// A target that finds no receive tries again every 0.64 ms until it does.
const RNR_TIMER: u8 = 12;
const RNR_RETRY: u8 = 7;
const RETRY_COUNT: u8 = 7;

enum Phase {
    Resting,
    /// The connection has ended, and the data path has yet to give its channel up.
    Retiring,
    Resolving {
        token: u64,
    },
    LoggingIn(Connection, Channel),
    /// The data path has the channel.
    Online {
        _connection: Connection,
    },
}

/// Dropping it, at `PASSIVE_LEVEL` and once it [is quiet](Self::is_quiet), gives all back to the HCA.
pub struct Link {
    /// The target's SCSI ID.
    id: usize,
    pub extension: u64,
    ways: Vec<IoService>,
    /// That of the latest attempt.
    way: Option<IoService>,
    dialer: Dialer,
    phase: Phase,
    /// The target's own, so that no other can use its keys. The data path has a lender in it.
    pd: Option<Pd>,
    /// The domain and the lender are from before a loss of the HCA.
    stale: bool,
    target: Arc<Target>,
    dpc: Arc<Dpc>,
}

impl Link {
    pub fn new(
        site: &Site,
        id: usize,
        extension: u64,
        target: &Arc<Target>,
    ) -> ribs_wdm::Result<Self> {
        let theirs = target.clone();
        let dpc = shared(Dpc::new(move |_| theirs.service())?)?;
        target.install(Initiator::new(site.depth, site.hold)?);
        Ok(Self {
            id,
            extension,
            ways: Vec::new(),
            way: None,
            dialer: Dialer::default(),
            phase: Phase::Resting,
            pd: None,
            stale: false,
            target: target.clone(),
            dpc,
        })
    }

    /// A channel stays even if its way is no longer listed.
    pub fn set_ways<'a>(
        &mut self,
        ways: impl Iterator<Item = &'a IoService> + Clone,
    ) -> ibbus::Result {
        if !self.ways.iter().eq(ways.clone()) {
            self.ways.try_reserve(ways.clone().count())?;
            self.ways.clear();
            self.ways.extend(ways);
            self.dialer.hurry();
        }
        Ok(())
    }

    /// Does what is due, and returns when to call again unless the thread is woken first.
    pub fn tend(&mut self, passive: &Passive, site: &Site, news: &News) -> Option<Duration> {
        if let Err(fault) = self.heed(news).and_then(|()| self.step(passive, site)) {
            self.fail(site, fault);
        }
        if news.restored {
            // After sleep the link has yet to train, however long ago the channel ended.
            self.target.with(|initiator, _, now| initiator.hold_again(now));
        }
        if news.restored || news.port_active {
            self.dialer.hurry();
        }
        if matches!(self.phase, Phase::Retiring) {
            self.retire();
        }
        if self.stale && matches!(self.phase, Phase::Resting) {
            drop(self.target.with(|_, wire, _| wire.lender.take()));
            (self.pd, self.stale) = (None, false);
        }
        let attempt = self.may_dial().then(|| self.dialer.next_attempt());
        self.target.with(|initiator, _, _| initiator.deadline())?.into_iter().chain(attempt).min()
    }

    #[inline(never)]
    fn retire(&mut self) {
        if let Some(Poll::Ready(_channel)) = self.target.with(|it, wire, _| wire.retire(it)) {
            self.phase = Phase::Resting;
        }
    }

    fn may_dial(&self) -> bool {
        matches!(self.phase, Phase::Resting) && !self.stale && !self.ways.is_empty()
    }

    fn heed(&mut self, news: &News) -> Result<(), Fault> {
        self.stale |= news.lost;
        match self.phase {
            Phase::Resting | Phase::Retiring => Ok(()),
            _ if news.lost => Err(Status::LOST.into()),
            _ if self.way.is_some_and(|way| news.went_down(way.port)) => {
                Err(Status::PORT_NOT_ACTIVE.into())
            }
            _ => Ok(()),
        }
    }

    fn step(&mut self, passive: &Passive, site: &Site) -> Result<(), Fault> {
        let letter = site.mailbox.letter(self.id);
        match self.phase {
            Phase::Resting if self.may_dial() && self.dialer.next_attempt() <= time::now() => {
                self.resolve(site).map_err(no_path)
            }
            Phase::Resting | Phase::Retiring => Ok(()),
            Phase::Resolving { token } => match letter.path {
                Some(path) => Ok(self.log_in(passive, site, token, &path.map_err(no_path)?)?),
                None => Ok(()),
            },
            Phase::LoggingIn(..) => match (letter.ended, letter.reply) {
                (Some(fault), _) => Err(fault),
                (None, Some(credits)) => Ok(self.go_online(passive, site, credits?)?),
                (None, None) => Ok(()),
            },
            Phase::Online { .. } => {
                let fault =
                    self.target.with(|initiator, wire, _| wire.take_fault(initiator)).flatten();
                fault.or(letter.ended).map_or(Ok(()), Err)
            }
        }
    }

    #[inline(never)]
    fn resolve(&mut self, site: &Site) -> ibbus::Result {
        self.way = self.dialer.choose(&self.ways).copied();
        let IoService { service_id, dgid, port, pkey, .. } = self.way.ok_or(Status::NOT_FOUND)?;
        let token = site.mailbox.begin_attempt(self.id);
        let request =
            PathRequest { port, pkey, dgid, patience: PATIENCE, max_age_ms: 0, service_id };
        site.client.query_path(token, &request)?;
        self.phase = Phase::Resolving { token };
        Ok(())
    }

    /// The domain, which is made with its lender when it is first needed.
    #[inline(never)]
    fn pd(&mut self, passive: &Passive, site: &Site) -> ibbus::Result<Pd> {
        if let Some(pd) = &self.pd {
            return Ok(pd.clone());
        }
        let hca = site.edge.hca();
        let pd = hca.alloc_pd(passive)?;
        let lender = Lender::new(passive, (hca, &pd), site.depth, &self.dpc)?;
        self.target.with(|_, wire, _| wire.lender = Some(lender));
        Ok(self.pd.insert(pd).clone())
    }

    #[inline(never)]
    fn log_in(&mut self, passive: &Passive, site: &Site, token: u64, path: &Path) -> ibbus::Result {
        let IoService { service_id, port, pkey, .. } = self.way.ok_or(Status::NOT_FOUND)?;
        let (pd, pkey_index) = (self.pd(passive, site)?, site.client.find_pkey(port, pkey)?.index);
        let (qp, mut channel) =
            Channel::new(passive, (site.edge.hca(), &pd), port, site.depth, self.dpc.clone())?;
        qp.modify(passive, &QpChange { state: QpState::INIT, pkey_index, qkey: 0 })?;
        channel.post_receives()?;
        let login = login::request(site.initiator, self.port_id(site));
        let offer = Offer {
            private_data: login.0.as_slice().into(),
            access: Access::REMOTE_READ | Access::REMOTE_WRITE,
            min_rnr_timer: RNR_TIMER,
            responder_depth: RESPONDER_DEPTH,
            rnr_retry: RNR_RETRY,
            ..Offer::default()
        };
        let request = ConnectRequest {
            service_id,
            ip: None,
            offer,
            path: *path,
            patience: PATIENCE,
            kind: QpKind::RC,
            retry_count: RETRY_COUNT,
        };
        self.phase = Phase::LoggingIn(site.client.connect(passive, token, qp, &request)?, channel);
        Ok(())
    }

    #[inline(never)]
    fn go_online(&mut self, passive: &Passive, site: &Site, credits: i32) -> ibbus::Result {
        let (Phase::LoggingIn(connection, channel), Some(way)) =
            (mem::replace(&mut self.phase, Phase::Resting), self.way)
        else {
            return Err(Status::INVALID_STATE);
        };
        connection.establish(passive, &[])?;
        self.phase = Phase::Online { _connection: connection };
        self.dialer.logged_in(time::now());
        let (target, gid) = (self.port_id(site), Gid(way.dgid));
        info!(
            "logged in to target {target} at {gid} from port {}, as SCSI target {}",
            way.port, self.id
        );
        self.target.with(|initiator, wire, _| {
            wire.channel = Some(channel);
            initiator.connected(credits);
        });
        // The target may have sent already, and the CQ is not yet armed.
        self.dpc.queue();
        Ok(())
    }

    #[inline(never)]
    fn fail(&mut self, site: &Site, fault: Fault) {
        self.target.with(|initiator, _, now| initiator.lose(now, fault));
        let was_online = matches!(self.phase, Phase::Online { .. });
        self.phase = if was_online { Phase::Retiring } else { Phase::Resting };
        let (target, initiator) = (self.port_id(site), site.initiator);
        if !self.dialer.failed(time::now(), fault, self.ways.len()) {
            return;
        }
        match fault {
            // Sleep is no failure, and the HCA's driver reports a reset itself.
            Fault::Local(Status::LOST) => info!("target {target} has to wait: {fault}"),
            _ if was_online => warn!("lost target {target}: {fault}"),
            _ => warn!("initiator {initiator} cannot log in to target {target}: {fault}"),
        }
    }

    fn port_id(&self, site: &Site) -> PortId {
        PortId::new(site.io_class, self.extension, site.controller)
    }

    pub fn in_doubt(&self) -> Luns {
        self.target.with(|initiator, _, _| initiator.in_doubt()).unwrap_or_default()
    }

    pub fn log_out(&self) {
        self.target.with(|initiator, wire, _| initiator.close(wire));
    }

    /// Whether every request has been completed and, if `patient`, every send.
    pub fn is_quiet(&self, patient: bool) -> bool {
        let sending =
            self.target.with(|_, wire, _| wire.channel.as_ref().is_some_and(Channel::is_sending));
        self.target.is_idle() && !(patient && sending == Some(true))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        drop(self.target.with(|_, wire, _| mem::take(wire)));
    }
}

/// Our own port's trouble is the same cause whether it ends a channel or a question.
fn no_path(status: Status) -> Fault {
    match status {
        Status::LOST | Status::PORT_NOT_ACTIVE => Fault::Local(status),
        _ => Fault::NoPath(status),
    }
}
