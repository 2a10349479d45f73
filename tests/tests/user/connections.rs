//! The library's connections and MADs.

use anyhow::{Context, Result, bail};
use ibbus::{Status, upper::*, verbs::*};
use ribs_user::{Error, MadEvent};

use crate::rig::*;

#[test]
fn a_request_carries_its_addresses_and_data_and_can_be_refused_or_accepted() -> Result<()> {
    on_both_hcas(|site| {
        site.run(USER, |adapter| {
            let service_id = IpProtocol::TCP.service_id(7);
            let ip = IpHeader::new("192.0.2.1:99".parse()?, "192.0.2.2".parse()?);
            let with = |data: &'static [u8]| Offer { private_data: data.into(), ..offer() };
            let wish = ConnectRequest {
                service_id,
                ip: ip.as_ref(),
                offer: with(b"hi"),
                ..request(&adapter)?
            };
            let dial = || anyhow::Ok(End::new(&adapter, QpKind::RC, 1)?.0.dial(&wish)?);

            let unheard = dial()?.wait_until_established().map(drop);
            assert!(matches!(unheard, Err(Error::Rejected(RejectReason::INVALID_SERVICE_ID, _))));

            let listener = adapter.listen(&ListenRequest { service_id, ..listening() })?;
            let mut refused = dial()?;
            let incoming = listener.next(SOON)?.context("no request")?;
            assert_eq!((incoming.ip(), &incoming.private_data()[..3]), (ip.as_ref(), &b"hi\0"[..]));
            incoming.reject(RejectReason::CONSUMER, b"no")?;
            let Err(Error::Rejected(RejectReason::CONSUMER, data)) =
                refused.wait_until_established()
            else {
                bail!("it was not refused")
            };
            assert!(data.starts_with(b"no\0"));

            let (mut active, qp) = (dial()?, End::new(&adapter, QpKind::RC, 2)?.0);
            let mut passive =
                listener.next(SOON)?.context("no request")?.accept(qp, &with(b"yes"))?;
            assert!(active.wait_until_established()?.starts_with(b"yes\0"));
            passive.wait_until_established()?;
            assert_eq!(active.info()?.qp.remote_qpn, passive.qp().info().number);
            assert!(!passive.wait_until_ended(SOON)?);
            active.disconnect()?;
            assert!(active.wait_until_ended(SOON)? && passive.wait_until_ended(SOON)?);
            Ok(())
        })
    })
}

#[test]
fn a_dead_programs_peer_is_told_and_its_service_is_free() -> Result<()> {
    on_both_hcas(|site| {
        let (server, _) = site.spawn(USER, |adapter| {
            let (listener, (qp, _end)) =
                (adapter.listen(&listening())?, End::new(&adapter, QpKind::RC, 2)?);
            let mut connection =
                listener.next(None)?.context("no request")?.accept(qp, &offer())?;
            Ok(connection.wait_until_ended(None)?)
        });
        site.world.run_for(SOON.unwrap())?;
        let client = site.spawn(USER, |adapter| {
            let mut connection = End::new(&adapter, QpKind::RC, 1)?.0.dial(&request(&adapter)?)?;
            connection.wait_until_established()?;
            assert_eq!(adapter.listen(&listening()).err(), Some(Status::BUSY.into()));
            connection.wait_until_ended(None)?;
            Ok(adapter.listen(&listening()).map(drop)?)
        });
        site.world.run_for(SOON.unwrap())?;
        site.manage(|machine, _| machine.kill(server))?;
        site.finish(client)
    })
}

#[test]
fn an_agent_answers_a_long_mad() -> Result<()> {
    on_both_hcas(|site| {
        site.run(ADMINISTRATOR, |adapter| {
            let mut mads = adapter.mads()?;
            mads.serve(&AgentRequest {
                port: 2,
                management_class: 0x30,
                class_version: 1,
                oui: 0xabcdef,
            })?;
            let mut mad =
                [&[1, 0x30, 1, 1][..], &[0; 33], &[0xab, 0xcd, 0xef], &pattern(3, 3000)].concat();
            let address = path(&adapter)?.address;
            let request = MadRequest { mad: mad[..].into(), address, qpn: 0, patience: PATIENCE };
            let ticket = mads.send(&request)?;
            let Some(MadEvent::Request { mad: mut reply, address, qpn }) = mads.next(SOON)? else {
                bail!("no request has come")
            };
            assert_eq!(reply[40..], mad[40..]);
            reply[3] = 0x81;
            reply[40..].reverse();
            mads.call(&MadRequest { mad: reply[..].into(), address, qpn, patience: PATIENCE })?;
            let Some(MadEvent::Done { ticket: done, response }) = mads.next(SOON)? else {
                bail!("no response has come")
            };
            mad[40..].reverse();
            assert_eq!((done, &response?[40..]), (ticket, &mad[40..]));
            Ok(())
        })
    })
}
