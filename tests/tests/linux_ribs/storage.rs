//! Linux's `ib_srpt` as the target, with disks that are files in the guest's memory.

mod forgeries;
mod wiretap;

use std::{mem::take, time::Duration};

use ribs_sim::{DiskLoad, MachineId, Options, World, block_command};
use ribs_sim_hca::Model;
use ribs_sim_kernel::{Address, DeviceInfo, Operation, Payload, Reply, Submitted};
use ribs_tests::traced;
use ribs_wire::header::Operation as Transfer;

use self::wiretap::Wiretap;
use crate::{
    linux::{self, Shell},
    site::*,
};

ribs_wdk_abi::constants! {
    u8: SRB_STATUS_BUS_RESET, SRB_STATUS_SELECTION_TIMEOUT, SRB_STATUS_ERROR,
        SRB_STATUS_DATA_OVERRUN, SRB_STATUS_ABORTED, SRB_STATUS_NO_DEVICE;
}

const SIZES: [usize; 2] = [32 << 20, 4 << 20];
const DISKS: [Address; 2] = [Address { target: 0, lun: 0 }, Address { target: 0, lun: 1 }];
const CONFIGFS: &str = "/sys/kernel/config/target";

/// Alpha gets an ACL. So does `cabled`, to do the mixed I/O while alpha waits for its cable.
#[test]
fn s1_s2_ib_srpt_is_found_and_keeps_every_acknowledged_write() {
    let machines = [
        ("alpha", Model::Lx, &[][..]),
        ("never", Model::Lx, &["IocPollInterval=0"]),
        ("polling", Model::Lx, &["IocPollInterval=2000"]),
        ("cabled", Model::Lx, &[]),
    ];
    let mut site = Site::boot(Options::default(), &machines);
    let tap = Wiretap::attach(&mut site);
    let [large, small] = SIZES;
    site.run(&format!(
        "modprobe ib_mthca; modprobe -a ib_umad ib_uverbs target_core_file
         mount -t configfs configfs /sys/kernel/config
         for disk in 0,{large} 1,{small}; do
             lun=${{disk%,*}} size=${{disk#*,}}; store={CONFIGFS}/core/fileio_0/disk$lun
             truncate -s $size disk$lun; mkdir -p $store
             echo fd_dev_name=/tmp/disk$lun,fd_dev_size=$size >$store/control; echo 1 >$store/enable
         done
         until grep -q ACTIVE /sys/class/infiniband/mthca0/ports/1/state; do sleep 0.2; done"
    ));
    forgeries::malformed_discovery_replies_are_refused(&mut site);
    each_mode_finds_a_late_target_when_it_should(&mut site);
    the_devices_are_what_ibsrpdm_reports(&mut site, &tap);
    let initiator = the_log_has_what_the_acl_needs(&mut site);
    a_host_that_starts_later_finds_the_disks_by_itself(&mut site);
    commands_and_task_management_are_answered(&mut site);
    aborts_are_answered(&mut site, &tap);

    let mut load = DiskLoad::new(2, DISKS[1], small);
    load.max_blocks = 128;
    the_cable_is_pulled(&mut site, &mut load, &tap);
    the_target_is_unloaded(&mut site, &mut load, &initiator);
    forgeries::s2_a_credit_request_follows_the_login(&mut site, &tap);
    forgeries::malformed_srp_replies_are_refused(&mut site);
    io_resumes(&mut site, &mut load);

    let alpha = site.machines[0];
    let removed = site.world()[alpha].remove_all();
    site.wait_for("alpha's drivers to unload", |_| removed.take()).unwrap();
    let printed = site.run(&format!("{}\n{}", unload_target(), linux::UNLOAD));
    // Linux reports refused logins, logouts and cut transfers as errors. It must have met no bug.
    for words in ["WARNING", "BUG", "unknown opcode", "parsing SRP descriptor"] {
        assert!(!printed.contains(words), "{printed}");
    }
    site.live.guests.clear();
    site.world().unload().unwrap();
}

/// Runs `commands` with `$tpg` as each port's portal group. The first port, which has the
/// channel, comes last, so that the other is gone when it goes.
fn on_each_port(commands: &str) -> String {
    format!(
        "for port in 2 1; do
             tpg={CONFIGFS}/srpt/0x$(tr -d : </sys/class/infiniband/mthca0/ports/$port/gids/0)/tpgt_1
             {commands}
         done"
    )
}

fn load_target() -> String {
    let serve = format!(
        "for lun in 0 1; do
             mkdir -p $tpg/lun/lun_$lun; ln -s {CONFIGFS}/core/fileio_0/disk$lun $tpg/lun/lun_$lun/disk
         done
         echo 1 >$tpg/enable"
    );
    format!("modprobe ib_srpt\n{}", on_each_port(&serve))
}

/// The port is off meanwhile, so that no login finds only one of the disks.
fn allow(initiators: &str) -> String {
    on_each_port(&format!(
        "echo 0 >$tpg/enable
         for initiator in {initiators}; do for lun in 0 1; do
             mkdir -p $tpg/acls/$initiator/lun_$lun
             ln -s $tpg/lun/lun_$lun $tpg/acls/$initiator/lun_$lun/disk
         done; done
         echo 1 >$tpg/enable"
    ))
}

fn unload_target() -> String {
    let remove = "echo 0 >$tpg/enable
         rm $tpg/acls/*/lun_?/disk; rmdir $tpg/acls/*/lun_? $tpg/acls/*
         rm $tpg/lun/*/disk; rmdir $tpg/lun/* $tpg ${tpg%/*}";
    format!("{}\nrmdir {CONFIGFS}/srpt; rmmod ib_srpt", on_each_port(remove))
}

/// The units and their controllers.
fn devices(world: &World, machine: MachineId) -> Vec<DeviceInfo> {
    let all = world[machine].devices().0.into_iter();
    all.filter(|device| device.instance_path.starts_with(r"RIBS\V")).collect()
}

fn await_devices(site: &mut Site, machine: MachineId, count: usize) {
    site.wait_for("the devices", |world| {
        (world[machine].is_pnp_idle() && devices(world, machine).len() == count).then_some(())
    });
}

fn hca(site: &mut Site, machine: MachineId) -> String {
    site.world()[machine].devices().0.swap_remove(0).instance_path
}

fn rescan(site: &mut Site, machine: MachineId) {
    let hca = hca(site, machine);
    site.world()[machine].rescan(&hca);
}

fn await_trace(site: &mut Site, machine: &str, words: &str) {
    site.wait_for(words, |world| traced(world, machine, &[words]).then_some(()));
}

fn each_mode_finds_a_late_target_when_it_should(site: &mut Site) {
    let [alpha, never, polling, cabled] = site.machines[..] else { unreachable!() };
    await_devices(site, polling, 2);
    assert_eq!([alpha, cabled].map(|machine| devices(site.world(), machine)), [[], []]);
    [never, alpha].into_iter().for_each(|machine| rescan(site, machine));
    await_devices(site, alpha, 2);
    assert_eq!([never, cabled].map(|machine| devices(site.world(), machine)), [[], []]);
    // The links of `never` and `cabled` drop and come back.
    for card in [site.cards[1].guid, site.cards[3].guid] {
        site.world().fabric.set_plugged(card, 1, true);
    }
    await_devices(site, cabled, 2);
    assert_eq!(devices(site.world(), never), []);
    let story =
        ["DriverEntry of RibsIou", r"AddDevice of RibsIou for RIBS\V", "AddDevice of RibsSrp"];
    assert!(traced(site.world(), "alpha", &story) && traced(site.world(), "polling", &story));
}

fn the_devices_are_what_ibsrpdm_reports(site: &mut Site, tap: &Wiretap) {
    let printed = site.run("ibsrpdm");
    let field = |name: &str| {
        let mut lines = printed.lines().filter_map(|line| line.trim().strip_prefix(name));
        lines.next().unwrap_or_else(|| panic!("{name}: {printed}")).trim().to_owned()
    };
    let (guid, class) = (field("GUID:"), field("IO class :"));
    let device = u32::from_str_radix(&field("device ID:"), 16).unwrap();
    let (alpha, ours) = (site.machines[0], site.cards[0].guid.0);
    let [unit, controller] = &devices(site.world(), alpha)[..] else { panic!("not two devices") };
    assert!(unit.instance_path.ends_with(&format!("{:016x}{ours:016x}", site.linux.guid.0)));
    assert!(controller.instance_path.ends_with(&format!("{guid}{ours:016x}")), "{controller:?}");
    // Linux puts the vendor's OUI one byte too far on, where ibsrpdm misses its end.
    assert_eq!(controller.hardware_ids[3], format!(r"RIBS\V0002c9P{device:08x}"));
    assert_eq!((&*class, &*controller.stack[1]), ("0100", "RibsSrp"));

    // A target's port ID is the digits of its service's name, and its controller's GUID.
    let service = field("service[  0]:");
    let (id, digits) = service.split_once(" / SRP.T10:").unwrap();
    await_trace(site, "alpha", &format!("cannot log in to target 0x{digits}{guid}"));
    assert_eq!(format!("{:016x}", tap.seen().request.unwrap().1.service_id()), id);
}

fn the_log_has_what_the_acl_needs(site: &mut Site) -> String {
    let entries = site.world().trace.since(0).into_iter().filter(|entry| entry.source == "alpha");
    let line =
        entries.map(|entry| entry.text).find(|text| text.contains("no ACL for this initiator"));
    let initiator =
        line.unwrap().split(' ').find(|word| word.starts_with("0x")).unwrap().to_owned();
    site.run(&allow(&format!("{initiator} 0x{:032x}", site.cards[3].guid.0)));
    await_disks(site, site.machines[0]);
    initiator
}

fn await_disks(site: &mut Site, machine: MachineId) {
    let units = site.wait_for("both disks", |world| {
        Some(world[machine].storage_adapter("scsi0")?.units()).filter(|units| units.len() == 2)
    });
    assert!(
        units.iter().all(|it| it.name == "LIO-ORG FILEIO" && DISKS.contains(&it.address)),
        "{units:?}"
    );
}

fn a_host_that_starts_later_finds_the_disks_by_itself(site: &mut Site) {
    for machine in [site.machines[0], site.machines[1]] {
        let hca = hca(site, machine);
        let disabled = site.world()[machine].disable(&hca);
        site.wait_for("the card to stop", |_| disabled.take()).unwrap();
        site.world()[machine].enable(&hca);
    }
    await_disks(site, site.machines[0]);
}

fn execute(site: &mut Site, operation: Operation) -> Reply {
    execute_on(site, site.machines[0], DISKS[1], operation)
}

fn await_ready(site: &mut Site, disk: Address) {
    await_ready_on(site, site.machines[0], disk);
}

/// Reads until that succeeds, as a class driver does when it gets a unit attention.
fn await_ready_on(site: &mut Site, machine: MachineId, disk: Address) {
    const UNIT_ATTENTION: u8 = 6;
    for _ in 0..60 {
        let reply = execute_on(site, machine, disk, block_command(0, Payload::In(512)));
        match reply.srb_status {
            _ if reply.is_success() => return,
            SRB_STATUS_SELECTION_TIMEOUT => site.pause(Duration::from_secs(1)),
            _ => assert_eq!(reply.sense.get(2), Some(&UNIT_ATTENTION), "{reply:?}"),
        }
    }
    panic!("{disk:?} stays away");
}

fn submit(site: &mut Site, disk: Address, operation: Operation) -> Submitted {
    let alpha = site.machines[0];
    site.world()[alpha].storage_adapter("scsi0").unwrap().submit(disk, operation)
}

fn execute_on(site: &mut Site, machine: MachineId, disk: Address, operation: Operation) -> Reply {
    let request = site.world()[machine].storage_adapter("scsi0").unwrap().submit(disk, operation);
    site.wait_for("a reply", |_| request.take())
}

fn commands_and_task_management_are_answered(site: &mut Site) {
    let reply = execute(site, block_command(SIZES[1] / 512, Payload::In(512)));
    // ILLEGAL REQUEST, LOGICAL BLOCK ADDRESS OUT OF RANGE.
    assert_eq!((reply.srb_status, reply.sense[2], reply.sense[12]), (SRB_STATUS_ERROR, 5, 0x21));
    let (cdb, timeout) = (vec![0x12, 0, 0, 0, 36, 0], Duration::from_secs(60));
    let reply = execute(site, Operation::Command { cdb, payload: Payload::In(200), timeout });
    assert_eq!((reply.srb_status, reply.transferred), (SRB_STATUS_DATA_OVERRUN, 36));

    assert!(execute(site, Operation::ResetUnit).is_success());
    DISKS.into_iter().for_each(|disk| await_ready(site, disk));
    assert!(!traced(site.world(), "alpha", &["lost target"]));
}

/// Of a write whose data is held up, and of a read whose response is.
fn aborts_are_answered(site: &mut Site, tap: &Wiretap) {
    let cases = [
        (Payload::Out([0x5a; 512].into()), Transfer::READ_RESPONSE_ONLY, "Found referenced"),
        (Payload::In(512), Transfer::SEND_ONLY, "Sending TMR_TASK_DOES_NOT_EXIST"),
    ];
    for (payload, held, words) in cases {
        let is_write = matches!(payload, Payload::Out(_));
        let sender = if is_write { site.cards[0].guid } else { site.linux.guid };
        tap.seen().losing = Some((sender, held));
        let command = submit(site, DISKS[1], block_command(0, payload));
        site.wait_for("a packet to be lost", |_| take(&mut tap.seen().has_lost).then_some(()));
        let abort = submit(site, DISKS[1], Operation::Abort(command.clone()));
        site.run(&format!("until dmesg | grep -q 'ABORT_TASK: {words}'; do sleep 0.1; done"));
        tap.seen().losing = None;
        assert!(site.wait_for("the abort", |_| abort.take()).is_success());
        tap.seen().has_lost = false;
        let reply = command.take().unwrap();
        match is_write {
            true => assert_eq!(reply.srb_status, SRB_STATUS_ABORTED),
            false => assert!(reply.is_success() && reply.data == [0; 512], "{reply:?}"),
        }
    }
    assert!(!traced(site.world(), "alpha", &["lost target"]));
}

/// Runs `load` until `stop` says so. That hears whether the load is done.
fn work_until(site: &mut Site, load: &mut DiskLoad, stop: impl Fn(&DiskLoad, bool) -> bool) {
    work_on(site, site.machines[0], load, stop);
}

fn work_on(
    site: &mut Site,
    machine: MachineId,
    load: &mut DiskLoad,
    stop: impl Fn(&DiskLoad, bool) -> bool,
) {
    site.wait_for("the disk's requests", |world| {
        let is_done = load.step(world[machine].storage_adapter("scsi0")).unwrap();
        stop(load, is_done).then_some(())
    });
}

fn work(site: &mut Site, load: &mut DiskLoad, bytes: usize) {
    load.budget = bytes;
    work_until(site, load, |_, is_done| is_done);
}

fn mixed_io_matches_the_backing_file(site: &mut Site, load: &mut DiskLoad) {
    // In parts, as each wait has a limit.
    for part in 1..=16 {
        work_on(site, site.machines[3], load, |load, is_done| {
            is_done || part < 16 && load.moved > part << 24
        });
    }
    assert!(load.failures.is_empty() && load.moved >= 256 << 20, "{:?}", load.failures);
    let expected = sha1_smol::Sha1::from(load.disk()).digest();
    assert_eq!(site.run("sha1sum <disk0"), format!("{expected}  -\n"));
}

fn begin_writes(site: &mut Site, load: &mut DiskLoad) {
    let enough = load.moved + (256 << 10);
    load.budget = usize::MAX;
    work_until(site, load, |load, _| load.moved > enough && load.outstanding_writes() >= 8);
}

/// Some requests have failed, all of them cleanly, and the file has every write that was acknowledged.
fn check_file(site: &mut Site, load: &mut DiskLoad) {
    // The last is the target's own word, such as a unit attention.
    let clean = [
        SRB_STATUS_BUS_RESET,
        SRB_STATUS_SELECTION_TIMEOUT,
        SRB_STATUS_NO_DEVICE,
        SRB_STATUS_ERROR,
    ];
    let failures = take(&mut load.failures);
    assert!(!failures.is_empty() && failures.keys().all(|it| clean.contains(it)), "{failures:?}");
    let job = site.live.guests[0].start("cat disk1").unwrap();
    let file = site.live.wait(0, job, Duration::from_secs(120)).unwrap().stdout;
    assert_eq!(file.len(), SIZES[1]);
    load.compare(0, &file).unwrap();
}

fn io_resumes(site: &mut Site, load: &mut DiskLoad) {
    await_ready(site, DISKS[1]);
    work(site, load, 2 << 20);
    assert!(load.failures.is_empty(), "{:?}", load.failures);
}

/// It stays out until Linux has used up its retries, and for longer than a command's timeout.
fn the_cable_is_pulled(site: &mut Site, load: &mut DiskLoad, tap: &Wiretap) {
    let (card, cabled, clock) = (site.cards[0].guid, site.machines[3], site.world().clock.clone());
    await_disks(site, cabled);
    await_ready_on(site, cabled, DISKS[0]);
    begin_writes(site, load);
    site.world().fabric.set_plugged(card, 1, false);
    load.budget = 0;
    work_until(site, load, |load, _| !load.failures.is_empty());
    let (cdb, timeout) = (vec![0x12, 0, 0, 0, 36, 0], Duration::from_secs(10));
    let held =
        submit(site, DISKS[0], Operation::Command { cdb, payload: Payload::In(36), timeout });
    let until = clock.now() + Duration::from_secs(20);

    let mut mixed = DiskLoad::new(1, DISKS[0], SIZES[0]);
    mixed.budget = 256 << 20;
    tap.seen().unanswered.clear();
    tap.seen().deepest = 0;
    work_on(site, cabled, &mut mixed, |_, _| clock.now() >= until);
    assert_eq!(tap.seen().deepest, 32);

    site.world().fabric.set_plugged(card, 1, true);
    mixed_io_matches_the_backing_file(site, &mut mixed);
    assert!(site.wait_for("the command that waited", |_| held.take()).is_success());
    work(site, load, 0);
    check_file(site, load);
    io_resumes(site, load);
}

fn the_target_is_unloaded(site: &mut Site, load: &mut DiskLoad, initiator: &str) {
    let [alpha, never, polling, _] = site.machines[..] else { unreachable!() };
    begin_writes(site, load);
    let unloading = site.start(&unload_target());
    work_until(site, load, |load, _| !load.failures.is_empty());
    load.budget = 0;
    site.live.finish(unloading);
    rescan(site, alpha);
    [polling, alpha].into_iter().for_each(|machine| await_devices(site, machine, 0));

    // Nobody asks for a scan now.
    site.run(&format!("{}\n{}", load_target(), allow(initiator)));
    await_disks(site, alpha);
    work(site, load, 0);
    check_file(site, load);
    io_resumes(site, load);
    await_devices(site, polling, 2);
    assert_eq!(devices(site.world(), never), []);
}
