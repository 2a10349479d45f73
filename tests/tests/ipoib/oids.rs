//! OIDs, statistics and settings.

use std::time::Duration;

use anyhow::Result;
use ribs_sim::Options;
use ribs_sim_kernel::OidError;
use ribs_wdk_abi::constant;

use crate::rig::*;

ribs_wdk_abi::constants! {
    i32: NDIS_STATUS_BUFFER_TOO_SHORT, NDIS_STATUS_INVALID_DATA, NDIS_STATUS_INVALID_LENGTH,
        NDIS_STATUS_MULTICAST_FULL, NDIS_STATUS_NOT_SUPPORTED;
    u32: NDIS_PACKET_TYPE_DIRECTED, NDIS_PACKET_TYPE_MULTICAST, NDIS_PACKET_TYPE_SOURCE_ROUTING;
}

const FRAME: u32 = MTU as u32 + 14;
const FILTER: &str = "OID_GEN_CURRENT_PACKET_FILTER";
const LIST: &str = "OID_802_3_MULTICAST_LIST";

#[test]
fn the_adapter_describes_itself() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &[])?;
    let adapter = rig.adapter(ALPHA);
    assert_eq!((adapter.mtu(), adapter.link().speed), (MTU, 20_000_000_000));
    assert_eq!(rig.query(ALPHA, "OID_802_3_PERMANENT_ADDRESS")?, rig.adapter(ALPHA).mac());
    assert_eq!(rig.query(ALPHA, "OID_GEN_MAXIMUM_TOTAL_SIZE")?, FRAME.to_le_bytes());
    assert_eq!(rig.query(ALPHA, "OID_GEN_VENDOR_DESCRIPTION")?, b"ribs IP over InfiniBand\0");
    Ok(())
}

#[test]
fn statistics_count_each_kind_of_frame() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &[])?;
    rig.transfer(rig.packets(9, 1000))?;
    let unicast_bytes = 114 + 9 * 1014;
    for (side, member, expected) in [
        (ALPHA, "ifHCOutUcastPkts", 10),
        (ALPHA, "ifHCOutOctets", unicast_bytes + 42),
        (ALPHA, "ifHCOutBroadcastPkts", 1),
        (ALPHA, "ifHCInBroadcastPkts", 1),
        (ALPHA, "ifHCInOctets", 42),
        (BETA, "ifHCOutBroadcastOctets", 42),
        (BETA, "ifHCInUcastPkts", 10),
        (BETA, "ifHCInUcastOctets", unicast_bytes),
        (BETA, "ifHCInBroadcastPkts", 1),
        (BETA, "ifInErrors", 0),
    ] {
        assert_eq!(rig.counter(side, member)?, expected, "{member}");
    }
    assert_eq!(rig.query(BETA, "OID_GEN_RCV_OK")?, 11u64.to_le_bytes());
    let narrow = rig.adapter(ALPHA).query(constant("OID_GEN_XMIT_OK") as u32, 4);
    assert_eq!(rig.world().finish(&narrow)?, Ok(11u32.to_le_bytes().into()));
    Ok(())
}

#[test]
fn bad_requests_are_refused_with_their_cause() -> Result<()> {
    let mut rig = Rig::started(Options::default(), &[])?;
    let short = rig.adapter(ALPHA).query(constant("OID_GEN_STATISTICS") as u32, 151);
    let needed = OidError { status: NDIS_STATUS_BUFFER_TOO_SHORT, bytes_needed: 152 };
    assert_eq!(rig.world().finish(&short)?, Err(needed));
    for (oid, data, status) in [
        (FILTER, &[1, 0][..], NDIS_STATUS_INVALID_LENGTH),
        (FILTER, &NDIS_PACKET_TYPE_SOURCE_ROUTING.to_le_bytes(), NDIS_STATUS_NOT_SUPPORTED),
        (LIST, &[1; 7], NDIS_STATUS_INVALID_LENGTH),
        (LIST, &[1; 257 * 6], NDIS_STATUS_MULTICAST_FULL),
        (LIST, &[1; 256 * 6], NDIS_STATUS_SUCCESS),
        ("OID_GEN_LINK_PARAMETERS", &[0; 32], NDIS_STATUS_INVALID_DATA),
        ("OID_GEN_INTERRUPT_MODERATION", &[0; 12], NDIS_STATUS_INVALID_DATA),
    ] {
        assert_eq!(rig.set(ALPHA, oid, data)?, status, "{oid} with {} bytes", data.len());
    }
    Ok(())
}

#[test]
fn the_packet_filter_and_the_multicast_list_choose_the_frames() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &[])?;
    let group = [1, 0, 0x5e, 0, 0, 251];
    let mut frames = rig.packets(2, 300);
    frames[1][..6].copy_from_slice(&group);
    frames[1][30..34].copy_from_slice(&[224, 0, 0, 251]);
    frames.push(rig.arp_request(ALPHA));
    for (filter, list, passed) in [
        (0, &group[..], 0..0),
        (NDIS_PACKET_TYPE_DIRECTED | NDIS_PACKET_TYPE_MULTICAST, &[], 0..1),
        (NDIS_PACKET_TYPE_MULTICAST, &group, 1..2),
    ] {
        rig.set(BETA, FILTER, &filter.to_le_bytes())?;
        rig.set(BETA, LIST, list)?;
        // Alpha remembers for a while that nobody listened.
        rig.world().run_for(Duration::from_secs(1))?;
        rig.send(ALPHA, frames.clone())?;
        assert_eq!(rig.received(BETA), frames[passed]);
    }
    assert_eq!(rig.received(ALPHA).len(), 0, "a sender does not hear itself");
    Ok(())
}

#[test]
fn a_setting_out_of_range_is_logged_and_replaced() -> Result<()> {
    let settings = ["RqDepth=0x100", "SqDepth=127", "SaRetries=many"];
    let mut rig = Rig::acquainted(Options::default(), &settings)?;
    assert_eq!(rig.query(ALPHA, "OID_GEN_RECEIVE_BUFFER_SPACE")?, (256 * FRAME).to_le_bytes());
    assert_eq!(rig.query(ALPHA, "OID_GEN_TRANSMIT_BUFFER_SPACE")?, (512 * FRAME).to_le_bytes());
    assert_eq!(rig.logged(BETA, "SqDepth is 127, not from 128 to 1024; using 512"), 1);
    assert_eq!(rig.logged(BETA, "SaRetries is not a number from 1 to 100; using 10"), 1);
    Ok(())
}
