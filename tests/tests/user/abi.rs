//! What the IOCTLs allow to whom.

use std::{cell::Cell, iter, rc::Rc, time::Duration};

use anyhow::Result;
use ibbus::{Status, upper::*, user::*, verbs::*};
use ribs_sim::Options;
use ribs_sim_kernel::{CallSite, ProcessOptions, RegistryValue};
use ribs_wdk_abi::constants;
use zerocopy::IntoBytes;

use crate::{raw::*, rig::*};

constants! { i32: STATUS_ACCESS_DENIED; }

const MIB: u64 = 1 << 20;

#[test]
fn an_open_starts_once_with_a_version_that_is_known() -> Result<()> {
    on_both_hcas(|site| {
        site.run_raw(USER, || {
            let raw = Raw::file().unwrap();
            assert_eq!(raw.create(Ioctl::ALLOC_PD, &()), Err(Status::INVALID_STATE));
            let open = |version| {
                // A format that no HCA has leaves the caller with the IOCTLs.
                let opened =
                    raw.call(Ioctl::OPEN, &UserOpen { version, queue_format: !0, lost: 0 });
                opened.map(|it: UserOpened| (it.version, it.queue_format, it.memory_limit))
            };
            assert_eq!([0, 2].map(open), [Err(Status::UNKNOWN_VERSION); 2]);
            assert_eq!([1, 1].map(open), [Ok((1, 0, 256 * MIB)), Err(Status::INVALID_STATE)]);
            Ok(())
        })
    })
}

#[test]
fn raw_mads_privileged_qkeys_and_configuration_need_an_administrator() -> Result<()> {
    on_both_hcas(|site| {
        for (options, expected) in
            [(USER, Err(code(Status::ACCESS_DENIED))), (ADMINISTRATOR, Ok(()))]
        {
            site.run_raw(options, move || {
                let Stock { raw, channel, ud, path, .. } = Stock::new(SERVICE)?;
                let (qkey, patience) = (0x8001_0000, PATIENCE);
                let change = QpChange { state: QpState::READY_TO_SEND, pkey_index: 0, qkey };
                let mad = UserMad { channel, address: path.address, qpn: 0, patience };
                let request =
                    AgentRequest { port: 1, management_class: 9, class_version: 1, oui: 0 };
                let (like, join_state) = (Group { path, qkey }, JoinState::FULL);
                let group = UserGroup {
                    channel,
                    mgid: [0xff; 16],
                    patience,
                    like,
                    port: 1,
                    pkey: 0xffff,
                    join_state,
                    create: true,
                    reserved: [!0; _],
                };
                for (ioctl, input) in [
                    (Ioctl::MODIFY_QP, UserModifyQp { qp: ud, change }.as_bytes()),
                    (Ioctl::JOIN, group.as_bytes()),
                    (Ioctl::SEND_MAD, &[mad.as_bytes(), &[1, 9, 1, 1], &[0; 20]].concat()),
                    (Ioctl::SERVE_CLASS, UserServe { channel, request }.as_bytes()),
                    (
                        Ioctl::SET_PARTITION,
                        UserPartition { pkey: 5, present: true, reserved: !0 }.as_bytes(),
                    ),
                    (Ioctl::RESCAN, &[]),
                ] {
                    assert_eq!(
                        raw.control(ioctl, input, &mut [0; 8]).map(drop),
                        expected,
                        "{ioctl:?}"
                    );
                }
                Ok(())
            })?;
        }
        assert_eq!(site.run(USER, |adapter| Ok(adapter.partitions()?))?, [0x8005]);
        Ok(())
    })
}

#[test]
fn no_key_takes_a_program_outside_its_regions() -> Result<()> {
    on_both_hcas(|site| {
        site.run_raw(ADMINISTRATOR, || {
            let (victim, stock) = (Stock::new(1)?, Stock::new(2)?);
            let Stock { raw, ud, cq, pd, .. } = stock;
            for kind in [QpKind::SMI, QpKind::GSI] {
                let wish = UserCreateQp {
                    pd,
                    send_cq: cq,
                    receive_cq: cq,
                    srq: 0,
                    request: qp_request(kind, 1),
                };
                assert_eq!(raw.create(Ioctl::CREATE_QP, &wish), Err(Status::INVALID_PARAMETER));
            }
            // `None` if ibbus does not even pass it on.
            let send = |segment| {
                let posted: Posted =
                    raw.call(Ioctl::POST_DATAGRAMS, &stock.datagram(segment)[..])?;
                if posted.count == 0 {
                    return Ok(None);
                }
                raw.process.sleep(Duration::from_millis(20));
                let completion: Completion = raw.call(Ioctl::POLL_CQ, &cq)?;
                let change = QpChange { state: QpState::READY_TO_SEND, pkey_index: 0, qkey: 7 };
                raw.call::<()>(Ioctl::MODIFY_QP, &UserModifyQp { qp: ud, change })?;
                anyhow::Ok(Some(completion.status))
            };
            let (own, theirs) = (stock.segment(), victim.segment());
            assert_eq!(send(own)?, Some(CompletionStatus::SUCCESS));
            let denied = Some(CompletionStatus::LOCAL_PROTECTION);
            assert_eq!(send(Segment { address: own.address + PAGE - 1, ..own })?, denied);
            // The first keys of mthca's form, of ibsoft's for regions, and of its for domains.
            let keys = (0..64)
                .flat_map(|it| [it << 8 | own.key & 0xff, 1 << 16 | it, 1 << 31 | 1 << 12 | it]);
            let mut withheld = 0;
            for key in keys.chain([0, theirs.key]).filter(|&key| key != own.key) {
                let outcome = send(Segment { key, ..theirs })?;
                assert!(outcome.is_none() || outcome == denied, "key {key:#x}: {outcome:?}");
                withheld += usize::from(outcome.is_none());
            }
            assert_eq!(withheld, 1, "the domain's key for all memory was not among them");
            Ok(())
        })
    })
}

#[test]
fn a_process_has_one_quota_for_all_its_opens() -> Result<()> {
    on_both_hcas(|site| {
        site.world[site.machine].edit_hardware_key(
            &site.device,
            "UserMemoryLimit",
            RegistryValue::dword(2),
        );
        site.manage(|machine, hca| machine.restart(hca))??;
        let hog = site.spawn(USER, |adapter| {
            let held = adapter.alloc_pd()?.allocate(2 * MIB as usize, Access::empty())?;
            adapter.create_cq(1).err().filter(|it| *it == Status::QUOTA_EXCEEDED.into()).unwrap();
            std::mem::forget(held);
            Ok(())
        });
        site.world.run_for(Duration::from_secs(1))?;
        site.run_raw(USER, || {
            let raws = [Raw::open()?, Raw::open()?];
            let pds = raws.map(|raw| raw.create(Ioctl::ALLOC_PD, &()).unwrap());
            let own = raws[0].process.allocate(2 * MIB as usize, true).addr() as u64;
            let lock = |address| {
                raws[1].create(Ioctl::REGISTER, &memory(pds[1], address, MIB, Access::empty()))
            };
            let first =
                raws[0].create(Ioctl::ALLOCATE, &memory(pds[0], 0, MIB, Access::empty()))?;
            // It would touch one page more.
            assert_eq!(lock(own + 1), Err(Status::QUOTA_EXCEEDED));
            lock(own)?;
            raws[0].destroy(first)?;
            lock(own)?;

            let more = iter::from_fn(|| raws[1].create(Ioctl::ALLOC_PD, &()).ok());
            assert_eq!(more.count(), 256 - 2);
            assert_eq!(raws[0].create(Ioctl::ALLOC_PD, &()), Err(Status::QUOTA_EXCEEDED));
            raws[1].close();
            raws[0].create(Ioctl::ALLOC_PD, &())?;
            assert_eq!(iter::from_fn(|| Raw::file().ok()).count(), 16 - 1);
            assert_eq!(Raw::file().err(), Some(code(Status::QUOTA_EXCEEDED)));
            Ok(())
        })?;
        site.finish(hog)
    })
}

#[test]
fn by_default_an_ordinary_user_gets_no_mapping_and_works_on_its_own_memory() -> Result<()> {
    on_both_hcas(|site| {
        let setting = RegistryValue::dword(0);
        site.world[site.machine].edit_hardware_key(&site.device, "UserMappings", setting);
        site.manage(|machine, hca| machine.restart(hca))??;
        site.wait_for_ports()?;
        site.run(ADMINISTRATOR, |adapter| connected(&adapter).map(drop))?;
        site.run(USER, |adapter| {
            assert!(!adapter.bypasses_kernel());
            let (pd, mut cq) = (adapter.alloc_pd()?, adapter.create_cq(4)?);
            assert_eq!(pd.allocate(8, Access::empty()).err(), Some(Status::ACCESS_DENIED.into()));
            let (qp, mut sends, mut receives) =
                pd.create_qp(&cq, &cq, &qp_request(QpKind::UD, 2))?;
            for state in [QpState::INIT, QpState::READY_TO_RECEIVE, QpState::READY_TO_SEND] {
                qp.modify(&QpChange { state, pkey_index: 0, qkey: 7 })?;
            }
            let source = pd.register(pattern(1, 64), Access::empty())?;
            let sink = pd.register(vec![0; GRH_SIZE + 64], Access::LOCAL_WRITE)?;
            let room = [sink.segment(0..GRH_SIZE + 64)?];
            receives.post(&[Receive { id: 0, segments: room[..].into() }]).status.ok()?;
            let address =
                &pd.make_address(&AddressVector { port: 2, ..path(&adapter)?.address })?;
            // The HCA may not read what is mapped for it to write: an IOMMU could stop Windows.
            let (good, bad) = (CompletionStatus::SUCCESS, CompletionStatus::LOCAL_PROTECTION);
            for (payload, expected) in [(source.segment(0..64)?, good), (room[0], bad)] {
                let (payload, qpn, flags) = ([payload], qp.info().number, SendFlags::empty());
                let segments = payload[..].into();
                let send = Datagram { id: 0, segments, address, qpn, qkey: 7, flags, immediate: 0 };
                sends.post_datagrams(&[send]).status.ok()?;
                assert_eq!(cq.next(SOON)?.map(|it| it.status), Some(expected));
            }
            assert_eq!(sink.into_memory().map(|it| it[GRH_SIZE..].to_vec()), Some(pattern(1, 64)));
            Ok(())
        })
    })
}

#[test]
fn a_program_cannot_crowd_out_the_kernels_clients() -> Result<()> {
    let mut site = Site::new(Kind::Card, Options::default())?;
    let stock = Rc::new(Cell::new(None));
    let (process, made) =
        (site.world[site.machine].create_process("a C program", USER), stock.clone());
    site.manage(|machine, _| {
        machine.spawn_in(process, "first", move || made.set(Stock::new(1).ok()))
    })?;
    site.world.fabric.set_manager(None);
    let Stock { raw, channel, pd, cq, .. } = stock.get().unwrap();
    let main = move || {
        let ask = |timeout_ms, retries| {
            let patience = Patience { timeout_ms, retries };
            let request = PathRequest {
                port: 1,
                pkey: 0xffff,
                dgid: [1; 16],
                patience,
                ..Default::default()
            };
            raw.create(Ioctl::QUERY_PATH, &UserQueryPath { channel, request })
        };
        assert_eq!([ask(9, 0), ask(10_001, 0), ask(100, 16)], [Err(Status::INVALID_PARAMETER); 3]);
        assert_eq!(iter::from_fn(|| ask(10_000, 15).ok()).count(), 64);

        let request = ListenRequest { backlog: 512, ..listening() };
        assert_eq!(
            raw.create(Ioctl::LISTEN, &UserListen { channel, request }),
            Err(Status::QUOTA_EXCEEDED)
        );

        let wish = UserCreateQp {
            pd,
            send_cq: cq,
            receive_cq: cq,
            srq: 0,
            request: qp_request(QpKind::UD, 1),
        };
        let attach = |qp| UserAttach { qp, mgid: [0xff; 16], mlid: 0xc001, reserved: [0; _] };
        let attach =
            || raw.call::<()>(Ioctl::ATTACH, &attach(raw.create(Ioctl::CREATE_QP, &wish)?));
        assert_eq!(iter::from_fn(|| attach().ok()).count(), 8);

        for (ioctl, room) in [(Ioctl::WAIT, 513), (Ioctl::READ, 2 << 20)] {
            let outcome = raw.control(ioctl, channel.as_bytes(), &mut vec![0; room]);
            assert_eq!(outcome, Err(code(Status::LIMIT_REACHED)));
        }
    };
    let task = site.world[site.machine].spawn_in(process, "main", main);
    site.world.finish_program(site.machine, process, &task)?;
    site.world.unload()
}

#[test]
fn the_exceptions_of_locking_and_of_mapping_become_errors() -> Result<()> {
    on_both_hcas(|site| {
        let is_mapping = |site: &CallSite| site.routine == "MmMapLockedPagesSpecifyCache";
        let failure = site.world[site.machine].fail_allocation(0).only_where(is_mapping);
        site.run_raw(USER, || {
            let raw = Raw::open()?;
            let pd = raw.create(Ioctl::ALLOC_PD, &())?;
            let allocate = || raw.call(Ioctl::ALLOCATE, &memory(pd, 0, 8, Access::empty()));
            assert_eq!(allocate().err(), Some(Status::NO_MEMORY));
            let UserRegion { memory: view, .. } = allocate()?;
            let read_only = raw.process.allocate(PAGE as usize, false).addr() as u64;
            let lock =
                |address, access| raw.create(Ioctl::REGISTER, &memory(pd, address, 8, access));
            lock(read_only, Access::empty())?;
            let refusals = [
                lock(read_only, Access::LOCAL_WRITE),
                lock(8, Access::empty()),
                lock(view, Access::empty()),
            ];
            assert_eq!(refusals, [Err(Status::BAD_ADDRESS); 3]);
            Ok(())
        })?;
        assert!(failure.site().is_some());
        Ok(())
    })
}

#[test]
fn an_object_in_use_is_not_destroyed() -> Result<()> {
    on_both_hcas(|site| {
        site.run_raw(USER, || {
            let Stock { raw, channel, pd, cq, .. } = Stock::new(SERVICE)?;
            assert_eq!([channel, pd, cq].map(|it| raw.destroy(it)), [Err(Status::BUSY); 3]);
            Ok(())
        })
    })
}

#[test]
fn the_high_half_of_a_32_bit_callers_address_is_ignored() -> Result<()> {
    let mut site = Site::new(Kind::Soft, Options::default())?;
    for (is_32_bit, expected) in [(true, Ok(())), (false, Err(Status::BAD_ADDRESS))] {
        site.run_raw(ProcessOptions { is_32_bit, ..USER }, move || {
            let (raw, other) = (Raw::open()?, Raw::file().unwrap());
            let page = raw.process.allocate(PAGE as usize, true).addr() as u64;
            let (pd, dirty) = (raw.create(Ioctl::ALLOC_PD, &())?, page | 0xdead_beef << 32);
            let region = raw.call(Ioctl::REGISTER, &memory(pd, dirty, 8, Access::empty()));
            assert_eq!(region.map(|it: UserRegion| assert_eq!(it.info.address, page)), expected);
            let opened =
                other.create(Ioctl::OPEN, &UserOpen { version: 1, queue_format: 0, lost: dirty });
            assert_eq!(opened.map(drop), expected);
            let mapped: UserRegion =
                raw.call(Ioctl::ALLOCATE, &memory(pd, 0, 8, Access::empty()))?;
            assert_eq!(mapped.memory >> 32 == 0, is_32_bit);
            Ok(())
        })?;
    }
    site.world.unload()
}

#[test]
fn a_duplicated_handle_is_refused_and_keeps_nothing_past_its_owners_exit() -> Result<()> {
    on_both_hcas(|site| {
        let thief = site.world[site.machine].create_process("another program", ADMINISTRATOR);
        let file = site.run_raw(USER, move || {
            let Stock { raw, pd, .. } = Stock::new(SERVICE)?;
            let page = raw.process.allocate(PAGE as usize, true).addr() as u64;
            raw.create(Ioctl::REGISTER, &memory(pd, page, PAGE, Access::LOCAL_WRITE))?;
            let stolen = Raw { process: thief, file: raw.process.duplicate(raw.file, thief) };
            let attempt =
                thief.spawn("main", move || stolen.control(Ioctl::ALLOC_PD, &[], &mut [0; 8]));
            assert_eq!(raw.process.join(attempt), Err(STATUS_ACCESS_DENIED));
            Ok(stolen)
        })?;
        // The machine would have stopped at that exit if a page were still locked or mapped.
        site.run_raw(USER, || Stock::new(SERVICE).map(drop))?;
        site.manage(|machine, _| machine.spawn_in(thief, "main", move || file.close()))
    })
}

#[test]
fn no_reply_has_a_kernel_address() -> Result<()> {
    on_both_hcas(|site| {
        let words = Rc::new(Cell::new(Vec::new()));
        let (process, task) = site.world.spawn_program(site.machine, ADMINISTRATOR, {
            let words = words.clone();
            move |_| {
                let stock = Stock::new(SERVICE)?;
                let mut replies = Vec::new();
                for template in crate::malformed::templates(&stock) {
                    let mut output = [0xaa; 512];
                    let written = stock.raw.control(template.ioctl, &template.input, &mut output);
                    replies.extend(&output[..written.unwrap_or(0).next_multiple_of(8)]);
                }
                let all = replies.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
                words.set(all.collect());
                anyhow::Ok(())
            }
        });
        site.world.finish(&task)??;
        let words = words.take();
        assert!(words.len() > 40);
        for word in words {
            assert_eq!(site.world[site.machine].peek(word as usize, 1), None, "{word:#x}");
        }
        site.manage(|machine, _| machine.kill(process))
    })
}
