//! The thread that watches the card, and rebuilds it when it fails.

use core::{
    mem,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use ibbus::Passive;
use triomphe::Arc;

use crate::{
    Device, Error, IDLE, Platform, Result, chip::Lasting, life::Life, pci::Configuration, shared,
};

/// How often a working card is looked at.
const PERIOD: Duration = Duration::from_secs(1);
/// The seconds before each of the attempts that a run of failures is allowed.
const BACK_OFF: [u64; 10] = [0, 1, 2, 4, 8, 16, 30, 30, 30, 30];
/// A life as long as this ends a run of failures.
const STEADY: Duration = Duration::from_secs(30);

/// Keeps a device's card in service, from [`Self::start`] until [`Self::stop`]. Its owner makes one
/// call at a time.
#[must_use]
pub struct Keeper<P: Platform> {
    watch: Arc<Watch<P>>,
    thread: P::Thread,
}

struct Watch<P: Platform> {
    device: Arc<Device<P>>,
    lasting: Arc<Lasting<P>>,
    /// Held while the card is looked at, started or stopped.
    duty: P::Mutex<Duty<P>>,
    closed: AtomicBool,
}

struct Duty<P: Platform> {
    state: State<P>,
    /// How many attempts this run of failures has had.
    attempts: usize,
    /// The last failure that was logged. Attempts that only run into it again are not.
    logged: Option<Error>,
}

enum State<P: Platform> {
    /// Without power, or given up.
    Resting,
    Up {
        life: Life<P>,
        since: Duration,
    },
    Down {
        until: Duration,
    },
}

impl<P: Platform> Keeper<P> {
    /// Brings the card up. If that fails, it is not tried again.
    pub fn start(device: Arc<Device<P>>, passive: &Passive) -> Result<Self> {
        let (wake, configuration) = (P::signal()?, P::mutex(Configuration::new()?)?);
        let lasting = shared(Lasting { wake, give_way: AtomicBool::new(false), configuration })?;
        let duty = P::mutex(Duty { state: State::Resting, attempts: 0, logged: None })?;
        let watch = shared(Watch { device, lasting, duty, closed: AtomicBool::new(false) })?;
        let theirs = watch.clone();
        let keeper = Self { thread: P::spawn(passive, move |passive| theirs.run(passive))?, watch };
        let watch = &keeper.watch;
        match P::with_mutex(passive, &watch.duty, |duty| watch.bring_up(passive, duty)) {
            Ok(()) => Ok(keeper),
            Err(error) => {
                keeper.stop(passive);
                Err(error)
            }
        }
    }

    /// Stops the card, or any attempt to rebuild it, and reports it lost unless it was already.
    pub fn suspend(&self, passive: &Passive) {
        let Watch { lasting, duty, .. } = &*self.watch;
        lasting.give_way.store(true, Ordering::Release);
        P::with_mutex(passive, duty, |duty| {
            self.watch.take_down(passive, duty);
            lasting.give_way.store(false, Ordering::Release);
        });
    }

    /// Undoes [`Self::suspend`]. If the card does not come up now, the thread goes on trying.
    pub fn resume(&self, passive: &Passive) {
        P::with_mutex(passive, &self.watch.duty, |duty| {
            self.watch.take_down(passive, duty);
            (duty.attempts, duty.logged) = (0, None);
            self.watch.attempt(passive, duty);
        });
    }

    /// As [`Self::suspend`], for good.
    pub fn stop(self, passive: &Passive) {
        self.suspend(passive);
        self.watch.closed.store(true, Ordering::Release);
        P::raise(&self.watch.lasting.wake);
        drop(self.thread);
    }

    /// One turn of the thread, for a platform whose threads never run. Returns the time until the
    /// next.
    pub fn tend(&self, passive: &Passive) -> Duration {
        self.watch.tend(passive)
    }
}

impl<P: Platform> Watch<P> {
    fn run(&self, passive: &Passive) {
        let mut rest = IDLE;
        loop {
            self.device.platform.wait(passive, &self.lasting.wake, rest);
            if self.closed.load(Ordering::Acquire) {
                return;
            }
            rest = self.tend(passive);
        }
    }

    fn now(&self) -> Duration {
        self.device.platform.now()
    }

    fn tend(&self, passive: &Passive) -> Duration {
        P::with_mutex(passive, &self.duty, |duty| {
            match &duty.state {
                _ if self.lasting.give_way.load(Ordering::Acquire) => return IDLE,
                State::Up { life, since } if life.card.inspect(passive).is_err() => {
                    duty.logged = life.card.chip.cause();
                    if self.now().saturating_sub(*since) >= STEADY {
                        duty.attempts = 0;
                    }
                    self.take_down(passive, duty);
                    self.back_off(duty);
                }
                State::Down { until } if *until <= self.now() => self.attempt(passive, duty),
                _ => {}
            }
            match duty.state {
                State::Resting => IDLE,
                State::Up { .. } => PERIOD,
                State::Down { until } => until.saturating_sub(self.now()),
            }
        })
    }

    fn bring_up(&self, passive: &Passive, duty: &mut Duty<P>) -> Result {
        let life = Life::start(&self.device, passive, &self.lasting)?;
        duty.state = State::Up { life, since: self.now() };
        P::raise(&self.lasting.wake);
        Ok(())
    }

    fn take_down(&self, passive: &Passive, duty: &mut Duty<P>) {
        if let State::Up { life, .. } = mem::replace(&mut duty.state, State::Resting) {
            life.stop(&self.device, passive);
            log::info!("the card is stopped");
        }
    }

    fn attempt(&self, passive: &Passive, duty: &mut Duty<P>) {
        let Err(cause) = self.bring_up(passive, duty) else { return };
        if self.lasting.give_way.load(Ordering::Acquire) {
            return;
        }
        if duty.logged.replace(cause) != Some(cause) {
            log::error!("cannot restart the card: {cause}");
        }
        self.back_off(duty);
        P::raise(&self.lasting.wake);
    }

    fn back_off(&self, duty: &mut Duty<P>) {
        duty.state = if let Some(&seconds) = BACK_OFF.get(duty.attempts) {
            State::Down { until: self.now().saturating_add(Duration::from_secs(seconds)) }
        } else {
            log::error!(
                "giving up on the card after {} attempts; disable and enable it",
                duty.attempts
            );
            State::Resting
        };
        duty.attempts += 1;
    }
}
