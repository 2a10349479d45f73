//! Start-up tests of the two paths whose failure would otherwise show only as silence.

use core::time::Duration;

use ibbus::{
    Passive,
    verbs::{
        Arm, NewQp, Provider, QpCapacity, QpChange, QpKind, QpRequest, QpState, Receive, Segment,
    },
};
use ribs_infinihost::cmd::{NOP_IMMEDIATE, Opcode};
use triomphe::Arc;

use crate::{
    Device, Error, Platform, Result,
    card::{Card, Held},
    chip::wait_until,
    cmd::Command,
    cq::{self, Cq, Poller},
    mr::Pd,
    qp,
};

const PATIENCE: Duration = Duration::from_secs(2);

/// Has commands complete by event, and checks that one does.
pub fn interrupts<P: Platform>(card: &Card<P>, passive: &Passive) -> Result {
    card.control(passive, |transaction| {
        transaction.resources.commands.by_event = true;
        transaction.run(Command::new(Opcode::NOP, NOP_IMMEDIATE)).map(drop)
    })
}

/// Checks that arming a CQ that holds a flushed receive makes it fire. Only the doorbell can do that,
/// whereas a completion that came later might find the arming in the doorbell record.
#[inline(never)]
pub fn doorbells<P: Platform>(card: &Arc<Card<P>>, passive: &Passive) -> Result {
    let (pd, ()) = Card::create(card, passive, |transaction| Ok((transaction.create_pd()?, ())))?;
    // The queues are used where they lie, as each move would add their size to the frame.
    let mut made = cq::create(card, passive, None, 1, None);
    let tested = match &mut made {
        Ok((cq, Some(poller), _)) => with_cq(passive, &pd, cq, poller),
        Ok(_) => Err(Error::NoCompletion),
        Err(error) => Err(*error),
    };
    if let Ok((cq, ..)) = made {
        cq::destroy(cq, passive);
    }
    pd.destroy(passive, |_, _| {});
    tested
}

#[inline(never)]
fn with_cq<P: Platform>(
    passive: &Passive,
    pd: &Held<P, Pd>,
    cq: &Cq<P>,
    poller: &mut Poller<P>,
) -> Result {
    let card = &pd.card;
    let capacity = QpCapacity {
        sends: 1,
        receives: 1,
        send_segments: 1,
        receive_segments: 1,
        inline_bytes: 0,
    };
    let request = QpRequest { kind: QpKind::UD, port: 1, capacity };
    let mut made = qp::create(passive, pd, [cq; 2], None, &request);
    let tested = match &mut made {
        Ok((qp, _)) => {
            flush_a_receive(passive, qp).and_then(|()| await_event(card, passive, poller))
        }
        Err(error) => Err(*error),
    };
    if let Ok((qp, _)) = made {
        qp::destroy(qp.qp, passive);
    }
    tested
}

#[inline(never)]
fn flush_a_receive<P: Platform>(passive: &Passive, new: &mut NewQp<Device<P>>) -> Result {
    let NewQp { qp, receives, .. } = new;
    qp.card.control(passive, |transaction| {
        let change = |state| QpChange { state, ..QpChange::default() };
        qp.object.modify(transaction, &change(QpState::INIT))?;
        let nowhere: &[Segment] = &[];
        Device::post_receives(receives, &[Receive { id: 0, segments: nowhere.into() }])
            .status
            .ok()?;
        qp.object.modify(transaction, &change(QpState::READY_TO_RECEIVE))?;
        qp.object.modify(transaction, &change(QpState::ERROR))
    })
}

#[inline(never)]
fn await_event<P: Platform>(card: &Card<P>, passive: &Passive, poller: &mut Poller<P>) -> Result {
    expect(card, passive, || !poller.is_empty(), Error::NoCompletion)?;
    poller.arm(Arm::NEXT);
    expect(card, passive, || poller.events.has_fired(), Error::NoDoorbell)
}

/// Waits for something, unless the card fails first.
fn expect<P: Platform>(
    card: &Card<P>,
    passive: &Passive,
    has_happened: impl Fn() -> bool,
    otherwise: Error,
) -> Result {
    let mut inspected = Ok(());
    let ended = wait_until(&*card.chip.platform, passive, PATIENCE, || {
        has_happened() || {
            inspected = card.inspect(passive);
            inspected.is_err()
        }
    });
    if ended || has_happened() { inspected } else { Err(otherwise) }
}
