//! Logging in, which rides on the connection manager's messages (SRP annex B.6).

use ibbus::{
    Status,
    upper::{Ending, RejectReason},
};
use ribs_wire::srp::{BufferFormats, IuType, LoginRej, LoginReq, LoginRsp, PortId};
use zerocopy::FromBytes;

use crate::{Fault, MAX_IU};

/// More than we send, because Linux's target cuts its own responses to this length, and with them
/// the sense data.
const REQUESTED_IU: u32 = 260;
const FORMATS: BufferFormats = BufferFormats::DIRECT.union(BufferFormats::INDIRECT);

pub fn request(initiator: PortId, target: PortId) -> LoginReq {
    LoginReq::ZERO
        .with_kind(IuType::LOGIN_REQ)
        .with_max_initiator_iu(REQUESTED_IU)
        .with_formats(FORMATS)
        .with_initiator(initiator)
        .with_target(target)
}

/// The credits that a target's reply grants, which may be none yet.
pub fn credits(private_data: &[u8]) -> Result<i32, Fault> {
    let response = LoginRsp::read_from_prefix(private_data).ok().map(|(response, _)| response);
    let response = response.filter(|it| it.kind() == IuType::LOGIN_RSP && it.tag() == 0);
    let response = response.ok_or(Fault::Malformed("a reply that does not answer the login"))?;
    let credits = response.request_limit_delta().cast_signed();
    if !response.formats().contains(FORMATS) {
        Err(Fault::Lacks("direct or indirect descriptors"))
    } else if (response.max_initiator_iu() as usize) < MAX_IU {
        Err(Fault::Lacks("room for a command with its descriptors"))
    } else if credits < 0 {
        Err(Fault::Malformed("a negative request limit"))
    } else {
        Ok(credits)
    }
}

impl From<Ending<'_>> for Fault {
    fn from(ending: Ending<'_>) -> Self {
        match ending.result {
            Ok(()) => Self::Disconnected,
            Err(Status::REJECTED) => rejection(ending.reason, ending.private_data),
            Err(status) => Self::Local(status),
        }
    }
}

/// Why a target has rejected the connection.
pub fn rejection(reason: RejectReason, private_data: &[u8]) -> Fault {
    match LoginRej::read_from_prefix(private_data) {
        Ok((it, _)) if reason == RejectReason::CONSUMER && it.kind() == IuType::LOGIN_REJ => {
            Fault::LoginRejected(it.reason())
        }
        _ => Fault::ConnectionRejected(reason),
    }
}

#[cfg(test)]
mod tests {
    use ribs_wire::srp::LoginRejection;

    use super::*;

    #[test]
    fn a_reply_must_allow_all_that_we_send() {
        let good = LoginRsp::ZERO
            .with_kind(IuType::LOGIN_RSP)
            .with_request_limit_delta(128)
            .with_max_initiator_iu(MAX_IU as u32)
            .with_formats(FORMATS);
        assert_eq!(credits(&good.0), Ok(128));
        assert_eq!(credits(&good.with_request_limit_delta(0).0), Ok(0));
        assert!(credits(&good.0[..51]).is_err());
        for bad in [
            good.with_kind(IuType::RSP),
            good.with_tag(1),
            good.with_request_limit_delta(u32::MAX),
            good.with_max_initiator_iu(MAX_IU as u32 - 1),
            good.with_formats(BufferFormats::DIRECT),
        ] {
            assert!(credits(&bad.0).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_rejection_gives_its_reason() {
        let it = LoginRej::ZERO.with_kind(IuType::LOGIN_REJ).with_reason(LoginRejection(0x1_0006));
        assert_eq!(
            rejection(RejectReason::CONSUMER, &it.0).to_string(),
            "it rejects the login: no ACL for this initiator, or too many channels (0x00010006)"
        );
        assert_eq!(
            rejection(RejectReason::INVALID_SERVICE_ID, &it.0).to_string(),
            "it rejects the connection: INVALID_SERVICE_ID"
        );
    }
}
