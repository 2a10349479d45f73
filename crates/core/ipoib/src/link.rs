//! Membership of the broadcast group, which is what makes the link be up.

use core::{fmt, time::Duration};

use ibbus::{
    Status,
    upper::{Group, PortAttributes, PortState},
};

const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(16);

/// Why the link is down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Outage {
    #[error("the port has no link; check the cable")]
    NoLink,
    #[error("no subnet manager has configured the port yet")]
    NoSubnetManager,
    #[error("the subnet manager has not made the port a member of the partition")]
    NotInPartition,
    #[error("joining the broadcast group")]
    Joining,
    #[error("the partition has no broadcast group; enable IPoIB on it in the subnet manager")]
    NoGroup,
    #[error("the broadcast group runs at {}, but the port at only {}", Rate(*.group), Rate(*.port))]
    GroupTooFast { group: u32, port: u32 },
    #[error("the broadcast group's MTU is {group} bytes, but the port carries only {port}")]
    GroupMtuTooLarge { group: u16, port: u16 },
    #[error("cannot join the broadcast group: {0}")]
    Join(Status),
    #[error("the HCA is not usable: {0}")]
    Hca(Status),
}

/// In Mb/s.
struct Rate(u32);

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0 / 1000, self.0 % 1000 / 100) {
            (whole, 0) => write!(f, "{whole} Gb/s"),
            (whole, tenths) => write!(f, "{whole}.{tenths} Gb/s"),
        }
    }
}

/// What to ask the subnet administrator about the broadcast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Join,
    /// The group's parameters, to explain a refusal.
    Query,
}

/// Joins the group, and joins again whenever the port changes. One request is out at a time.
pub struct Link {
    /// `None` while the port cannot carry traffic.
    port: Option<PortAttributes>,
    state: Result<Group, Outage>,
    /// The next request, and when it is due.
    next: Option<(Request, Duration)>,
    asked: Option<Request>,
    delay: Duration,
}

impl Default for Link {
    fn default() -> Self {
        Self { port: None, state: Err(Outage::NoLink), next: None, asked: None, delay: FIRST_DELAY }
    }
}

impl Link {
    /// The group that the port is in, or why there is none.
    pub fn state(&self) -> Result<Group, Outage> {
        self.state
    }

    /// Starts again with the port as it is now. A port that is still active stays in its group
    /// meanwhile, so that traffic flows while one subnet manager takes over from another.
    ///
    /// A request that is out has become pointless: cancel it, and pass on its answer as usual.
    pub fn port_changed(&mut self, port: Result<PortAttributes, Outage>, in_partition: bool) {
        let port = port.and_then(|port| match port.state {
            PortState::ACTIVE if in_partition => Ok(port),
            PortState::ACTIVE => Err(Outage::NotInPartition),
            PortState::INITIALIZE | PortState::ARMED => Err(Outage::NoSubnetManager),
            _ => Err(Outage::NoLink),
        });
        match port {
            Ok(_) if self.port.is_some() => {}
            Ok(_) => self.state = Err(Outage::Joining),
            Err(outage) => self.state = Err(outage),
        }
        self.port = port.ok();
        self.next = self.port.map(|_| (Request::Join, Duration::ZERO));
        self.delay = FIRST_DELAY;
    }

    /// When [`Self::request`] will have something, unless it waits for an answer or an event.
    pub fn deadline(&self) -> Option<Duration> {
        self.next.filter(|_| self.asked.is_none()).map(|(_, due)| due)
    }

    /// The request to make now. Its outcome, a refusal to send it included, goes to
    /// [`Self::answered`].
    pub fn request(&mut self, now: Duration) -> Option<Request> {
        self.deadline().filter(|&due| due <= now)?;
        self.asked = self.next.take().map(|(request, _)| request);
        self.asked
    }

    pub fn answered(&mut self, answer: Result<Group, Status>, now: Duration) {
        let (Some(request), Some(port), None) = (self.asked.take(), self.port, self.next) else {
            return;
        };
        let outage = match (request, answer.map(|group| check(group, &port))) {
            (Request::Join, Ok(Ok(group))) => {
                self.state = Ok(group);
                return;
            }
            (Request::Join, Err(Status::REJECTED | Status::NOT_FOUND)) => {
                self.next = Some((Request::Query, now));
                return;
            }
            // Without a subnet manager the switches still forward as they did.
            (Request::Join, Err(_)) if self.state.is_ok() => return self.back_off(now),
            (Request::Join, Err(status)) => Outage::Join(status),
            (_, Ok(Err(outage))) => outage,
            (Request::Query, Err(Status::NOT_FOUND)) => Outage::NoGroup,
            (Request::Query, _) => Outage::Join(Status::REJECTED),
        };
        self.state = Err(outage);
        self.back_off(now);
    }

    /// The HCA's queues could not be set up, or have failed. Joins again after a while.
    pub fn failed(&mut self, status: Status, now: Duration) {
        if self.port.is_some() {
            self.state = Err(Outage::Hca(status));
            self.back_off(now);
        }
    }

    fn back_off(&mut self, now: Duration) {
        self.next = Some((Request::Join, now.saturating_add(self.delay)));
        self.delay = LONGEST_DELAY.min(self.delay * 2);
    }
}

fn check(group: Group, port: &PortAttributes) -> Result<Group, Outage> {
    let (rate, mtu) = (group.path.address.rate, group.path.mtu);
    if rate > port.rate {
        Err(Outage::GroupTooFast { group: rate, port: port.rate })
    } else if mtu > port.active_mtu {
        Err(Outage::GroupMtuTooLarge { group: mtu, port: port.active_mtu })
    } else {
        Ok(group)
    }
}
