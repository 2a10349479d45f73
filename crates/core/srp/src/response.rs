//! What a target sends, checked against its own lengths and against the command that it answers.

use ribs_wire::srp::{AerReq, ResponseCode, ResponseFlags, Rsp};
use zerocopy::FromBytes;

use crate::{Command, Fault, Outcome};

const TRUNCATED: Fault = Fault::Malformed("an information unit that is shorter than it says");

pub(crate) struct Response<'a> {
    header: Rsp,
    pub code: Option<ResponseCode>,
    pub sense: &'a [u8],
}

impl<'a> Response<'a> {
    pub fn parse(iu: &'a [u8]) -> Result<Self, Fault> {
        let (header, mut rest) = Rsp::read_from_prefix(iu).map_err(|_| TRUNCATED)?;
        let mut part = |flag, length: u32| match header.flags().contains(flag) {
            true => rest.split_off(..length as usize).map(Some).ok_or(TRUNCATED),
            false => Ok(None),
        };
        let data = part(ResponseFlags::RESPONSE_VALID, header.response_length())?;
        let code = data.map(|data| data.get(3).copied().map(ResponseCode).ok_or(TRUNCATED));
        let sense = part(ResponseFlags::SENSE_VALID, header.sense_length())?;
        Ok(Self { header, code: code.transpose()?, sense: sense.unwrap_or_default() })
    }

    pub fn outcome(&self, command: &Command) -> Result<Outcome, Fault> {
        use ResponseFlags as F;

        if self.code.is_some_and(|code| code != ResponseCode::COMPLETE) {
            return Ok(Outcome::Refused);
        }
        let (flags, header) = (self.header.flags(), &self.header);
        let (under, over, residual) = match command.writes() {
            true => (F::DATA_OUT_UNDER, F::DATA_OUT_OVER, header.data_out_residual()),
            false => (F::DATA_IN_UNDER, F::DATA_IN_OVER, header.data_in_residual()),
        };
        let missing = if flags.contains(under) { residual } else { 0 };
        let transferred = command.length().checked_sub(missing);
        let transferred = transferred.filter(|_| !flags.contains(under | over));
        Ok(Outcome::Answered {
            status: header.status(),
            transferred: transferred.ok_or(Fault::Malformed("an impossible residual count"))?,
            overrun: flags.contains(over),
        })
    }
}

/// The sense data of an asynchronous event.
pub(crate) fn event_sense(iu: &[u8]) -> Result<&[u8], Fault> {
    let (header, rest) = AerReq::read_from_prefix(iu).map_err(|_| TRUNCATED)?;
    rest.get(..header.sense_length() as usize).ok_or(TRUNCATED)
}

/// Whether sense data, in either format, is the unit attention REPORTED LUNS DATA HAS CHANGED.
pub(crate) fn luns_have_changed(sense: &[u8]) -> bool {
    let (key, codes) = match sense.first().map(|format| format & 0x7f) {
        Some(0x70 | 0x71) => (sense.get(2), sense.get(12..14)),
        Some(0x72 | 0x73) => (sense.get(1), sense.get(2..4)),
        _ => return false,
    };
    key.is_some_and(|key| key & 0xf == 6) && codes == Some(&[0x3f, 0x0e])
}
