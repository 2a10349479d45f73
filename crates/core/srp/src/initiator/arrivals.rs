//! The target's responses and requests. Anything malformed ends the channel, as the standard asks.

use core::time::Duration;

use ribs_wire::srp::{Header, IuType};
use zerocopy::FromBytes;

use super::{Initiator, MAX_REPLIES, Outcome, Request, Stage};
use crate::{
    Fault,
    response::{Response, event_sense, luns_have_changed},
};

impl<R: Request> Initiator<R> {
    /// Takes an information unit from the present channel.
    pub fn receive(&mut self, now: Duration, iu: &[u8]) {
        if self.is_online()
            && let Err(fault) = self.arrive(iu)
        {
            self.lose(now, fault);
        }
    }

    fn arrive(&mut self, iu: &[u8]) -> Result<(), Fault> {
        let (header, _) = Header::read_from_prefix(iu)
            .map_err(|_| Fault::Malformed("an information unit without a whole header"))?;
        match header.kind() {
            IuType::RSP => self.response(header.tag(), &Response::parse(iu)?)?,
            IuType::CRED_REQ => self.reply(IuType::CRED_RSP, header.tag())?,
            IuType::AER_REQ => {
                self.luns_changed |= luns_have_changed(event_sense(iu)?);
                self.reply(IuType::AER_RSP, header.tag())?;
            }
            IuType::T_LOGOUT => return Err(Fault::LoggedOut(header.reason())),
            _ => return Err(Fault::Malformed("an information unit of an unknown type")),
        }
        self.credits = self.credits.saturating_add(header.request_limit_delta().cast_signed());
        Ok(())
    }

    fn response(&mut self, tag: u64, response: &Response<'_>) -> Result<(), Fault> {
        let mut slots = self.slots.iter_mut().flatten();
        if let Some(slot) = slots.find(|slot| slot.stage == Stage::Sent { tag }) {
            let outcome = response.outcome(&slot.task.command)?;
            if outcome != Outcome::Refused && !response.sense.is_empty() {
                slot.task.request.store_sense(response.sense);
                self.luns_changed |= luns_have_changed(response.sense);
            }
            slot.stage = Stage::Revoking(outcome);
        } else if let Some(index) = self.overtaken.iter().position(|&it| it == tag) {
            self.overtaken.remove(index);
        } else if !self.managed(tag, response.code)? {
            return Err(Fault::Malformed("a response to no request"));
        }
        Ok(())
    }

    /// A reply needs no credit.
    fn reply(&mut self, kind: IuType, tag: u64) -> Result<(), Fault> {
        if self.replies.len() == MAX_REPLIES {
            return Err(Fault::Malformed("too many requests at once"));
        }
        self.replies.push_back(Header::ZERO.with_kind(kind).with_tag(tag));
        Ok(())
    }
}
