//! What `ib_srpt` never sends, made by altering its packets on the fabric.

use ribs_sim::block_command;
use ribs_sim_kernel::{Operation, Payload};
use ribs_wire::{
    Guid,
    cm::{Rep, Req},
    dm::{DmMad, IoControllerProfile},
    header::{Bth, Lrh},
    mad::{Attribute, Class, Mad},
    packet::Packet,
    srp::{Header, IuType, LoginRsp, ResponseFlags, Rsp},
};
use zerocopy::{FromBytes, IntoBytes};

use super::{
    DISKS, SRB_STATUS_BUS_RESET, await_ready, await_trace, devices, execute, load_target,
    wiretap::{self, SEND, Wiretap},
};
use crate::site::Site;

/// Has `alter` see every MAD of a class, with its sender, in place of any earlier forgery.
fn forge_mads(site: &mut Site, class: Class, mut alter: impl FnMut(Guid, &mut Mad) + 'static) {
    site.world().fabric.set_forger(move |sender, packet| {
        let mut mad = *packet.mad().filter(|mad| mad.header.class() == class)?;
        alter(sender, &mut mad);
        Some(mad.as_bytes().into())
    });
}

fn stop_forging(site: &mut Site) {
    site.world().fabric.set_forger(|_, _| None);
}

fn alter_profile(mad: &mut Mad, change: fn(IoControllerProfile) -> IoControllerProfile) {
    if mad.header.attribute_id() == IoControllerProfile::ID {
        let mad: &mut DmMad = mad.as_mut();
        mad.set_attribute(&change(mad.attribute()));
    }
}

/// Loads the target, whose first replies these are.
pub fn malformed_discovery_replies_are_refused(site: &mut Site) {
    type Damage = fn(&mut Mad);
    let cases: [(Damage, _, _); 3] = [
        (|mad| mad.header.set_attribute_modifier(9), "is not to the question", 0),
        (|mad| alter_profile(mad, |it| it.with_service_entries(255)), "it refuses, with status", 0),
        (|mad| alter_profile(mad, |it| it.with_guid(Guid(0))), "a GUID is zero", 1),
    ];
    let (linux, polling) = (site.linux.guid, site.machines[2]);
    for (index, (damage, cause, most_devices)) in cases.into_iter().enumerate() {
        forge_mads(site, Class::DEV_MGT, move |sender, mad| {
            if sender == linux {
                damage(mad);
            }
        });
        if index == 0 {
            site.run(&load_target());
        }
        await_trace(site, "polling", cause);
        assert!(devices(site.world(), polling).len() <= most_devices, "{cause}");
    }
    stop_forging(site);
}

fn login_response(reply: &mut Mad) -> &mut LoginRsp {
    const PRIVATE_DATA: usize = 60;
    LoginRsp::mut_from_prefix(&mut reply.as_mut_bytes()[PRIVATE_DATA..]).unwrap().0
}

/// The login is stripped of its credits, so nothing moves without the request. That takes the first
/// PSN, and Linux is told to begin at the second.
pub fn s2_a_credit_request_follows_the_login(site: &mut Site, tap: &Wiretap) {
    const PSN_MASK: u32 = 0xff_ffff;
    forge_mads(site, Class::COM_MGT, |_, mad| match mad.header.attribute_id() {
        Req::ID => {
            let request = Req::mut_from_bytes(&mut mad.body).unwrap();
            request.set_starting_psn((request.starting_psn() + 1) & PSN_MASK);
        }
        Rep::ID => login_response(mad).set_request_limit_delta(0),
        _ => {}
    });
    tap.seen().is_established = false;
    let alpha = site.machines[0];
    let seen = site.world()[alpha].logged_lines().len();
    super::submit(site, DISKS[1], Operation::ResetTarget);
    let (route, request) = site.wait_for("the login", |_| {
        let seen = tap.seen();
        seen.request.filter(|_| seen.is_established)
    });
    stop_forging(site);

    let grant = Header::ZERO.with_kind(IuType::CRED_REQ).with_tag(70).with_request_limit_delta(64);
    let bth = Bth::ZERO.with_opcode(SEND).with_pkey(request.pkey()).with_dest_qp(request.qpn());
    let packet = Packet {
        lrh: Lrh::ZERO.with_slid(route.dlid()).with_dlid(route.slid()),
        bth: bth.with_psn(request.starting_psn().wrapping_sub(1) & PSN_MASK),
        payload: &grant.0,
        ..Packet::default()
    };
    let linux = site.linux.guid;
    site.world().fabric.inject(linux, 1, &packet);
    DISKS.into_iter().for_each(|disk| await_ready(site, disk));
    assert_eq!(tap.seen().credit_response, Some(70));
    let logged = site.world()[alpha].logged_lines().split_off(seen);
    assert!(logged.iter().all(|(_, line)| line.ends_with("has asked for a reset")), "{logged:?}");
}

pub fn malformed_srp_replies_are_refused(site: &mut Site) {
    type Damage = fn(Rsp) -> Rsp;
    let cases: [(Damage, _); 4] = [
        (|it| it.with_kind(IuType::LOGIN_RSP), "an information unit of an unknown type"),
        (|it| it.with_tag(1), "a response to no request"),
        (
            |it| it.with_flags(ResponseFlags::SENSE_VALID).with_sense_length(u32::MAX),
            "an information unit that is shorter than it says",
        ),
        (
            |it| it.with_flags(ResponseFlags::DATA_IN_UNDER).with_data_in_residual(513),
            "an impossible residual count",
        ),
    ];
    for (index, (damage, cause)) in cases.into_iter().enumerate() {
        site.world().fabric.set_forger(move |_, packet| {
            wiretap::header(packet).filter(|it| it.kind() == IuType::RSP)?;
            Some(damage(Rsp::read_from_prefix(packet.payload).ok()?.0).0.into())
        });
        let reply = execute(site, block_command(0, Payload::In(512)));
        assert_eq!(reply.srb_status, SRB_STATUS_BUS_RESET, "{cause}");
        if index == 0 {
            forge_mads(site, Class::COM_MGT, |_, mad| {
                if mad.header.attribute_id() == Rep::ID {
                    login_response(mad).set_kind(IuType::RSP);
                }
            });
            await_trace(site, "alpha", "a reply that does not answer the login");
        }
        stop_forging(site);
        await_trace(site, "alpha", cause);
        await_ready(site, DISKS[1]);
    }
}
