//! `SubnSet(PortInfo)` (14.2.5.6).

use ribs_wire::{
    LinkSpeed, LinkWidth, lid,
    mad::MadStatus,
    smp::{PhysicalState, PortInfo, PortState},
};

use super::port::{Port, Role};

impl Port {
    /// Applies all of `wanted` that can be written or, if any of that is invalid, nothing.
    pub(super) fn set_info(&mut self, wanted: &PortInfo) -> Result<(), MadStatus> {
        let mut info = self.info;
        if self.role != Role::SwitchExternal {
            set_addresses(&mut info, wanted).ok_or(MadStatus::INVALID_FIELD)?;
        }
        if self.role != Role::SwitchManagement {
            set_link_layer(&mut info, wanted).ok_or(MadStatus::INVALID_FIELD)?;
        }
        self.info = info;

        let physical = wanted.physical_state();
        // Down leads back to Init, so a port that is there already keeps its link. OpenSM writes it
        // whenever it changes the lanes or the MTU, and expects an answer.
        let is_reset =
            wanted.port_state() == PortState::DOWN && info.port_state() > PortState::INIT;
        let retrain = is_reset || physical != PhysicalState::NO_CHANGE;
        if retrain && self.is_open && self.role != Role::SwitchManagement {
            self.set_link(None);
            if physical != PhysicalState::NO_CHANGE {
                self.info.set_physical_state(physical);
            }
        }
        Ok(())
    }
}

fn set_addresses(info: &mut PortInfo, wanted: &PortInfo) -> Option<()> {
    *info = info
        .with_m_key(wanted.m_key())
        .with_m_key_lease_period(wanted.m_key_lease_period())
        .with_m_key_protect_bits(wanted.m_key_protect_bits())
        .with_gid_prefix(wanted.gid_prefix())
        .with_lid(wanted.lid())
        .with_lmc(wanted.lmc())
        .with_master_sm_lid(wanted.master_sm_lid())
        .with_master_sm_sl(wanted.master_sm_sl())
        .with_subnet_timeout(wanted.subnet_timeout())
        .with_m_key_violations(wanted.m_key_violations())
        .with_pkey_violations(wanted.pkey_violations())
        .with_qkey_violations(wanted.qkey_violations());
    (wanted.lid().max(wanted.master_sm_lid()) < lid::FIRST_MULTICAST).then_some(())
}

fn set_link_layer(info: &mut PortInfo, wanted: &PortInfo) -> Option<()> {
    let (widths, speeds) = (info.link_width_supported().0, info.link_speed_supported().0);
    if wanted.link_width_enabled().0 != 0 {
        info.set_link_width_enabled(LinkWidth(subset(
            wanted.link_width_enabled().0,
            0xff,
            widths,
        )?));
    }
    if wanted.link_speed_enabled().0 != 0 {
        info.set_link_speed_enabled(LinkSpeed(subset(wanted.link_speed_enabled().0, 0xf, speeds)?));
    }
    if wanted.neighbor_mtu().0 != 0 {
        info.set_neighbor_mtu(Some(wanted.neighbor_mtu()).filter(|&mtu| mtu <= info.mtu_cap())?);
    }
    if wanted.operational_vls() != 0 {
        info.set_operational_vls(Some(wanted.operational_vls()).filter(|&n| n <= info.vl_cap())?);
    }
    match wanted.link_down_default_state() {
        PhysicalState::NO_CHANGE => {}
        state @ (PhysicalState::SLEEP | PhysicalState::POLLING) => {
            info.set_link_down_default_state(state);
        }
        _ => return None,
    }
    match (info.port_state(), wanted.port_state()) {
        (_, PortState::NO_CHANGE | PortState::DOWN) => {}
        (PortState::INIT, next @ PortState::ARMED)
        | (PortState::ARMED, next @ PortState::ACTIVE) => info.set_port_state(next),
        _ => return None,
    }
    *info = info
        .with_vl_high_limit(wanted.vl_high_limit())
        .with_vl_stall_count(wanted.vl_stall_count())
        .with_hoq_life(wanted.hoq_life())
        .with_local_phy_errors(wanted.local_phy_errors())
        .with_overrun_errors(wanted.overrun_errors());
    (wanted.physical_state() <= PhysicalState::DISABLED).then_some(())
}

/// The widths or speeds to enable, where the code `all` stands for every supported one.
fn subset(wanted: u8, all: u8, supported: u8) -> Option<u8> {
    if wanted == all { Some(supported) } else { (wanted & !supported == 0).then_some(wanted) }
}
