//! A million seeded requests, each spoiled in one way and refused for that reason.

use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use ibbus::{Status, upper::*, user::*, verbs::*};
use ribs_sim::Options;
use ribs_sim_kernel::ProcessOptions;
use ribs_wdk_abi::constants;
use zerocopy::{Immutable, IntoBytes};

use crate::{raw::*, rig::*};

constants! { i32: STATUS_INVALID_DEVICE_REQUEST, STATUS_INVALID_HANDLE; }

/// On each of the two HCAs.
const ROUNDS: u64 = 50;
const SPOILED_IN_A_ROUND: usize = 10_000;

/// A request that is in order.
#[derive(Clone)]
pub struct Template {
    pub ioctl: Ioctl,
    pub input: Vec<u8>,
    /// How much of the input, and how much room for output, it cannot do without.
    least: [usize; 2],
    /// How many handles the input starts with.
    handles: usize,
}

fn template<R>(
    ioctl: Ioctl,
    handles: usize,
    input: &(impl Immutable + IntoBytes + ?Sized),
) -> Template {
    let input = input.as_bytes().to_vec();
    Template { ioctl, least: [input.len(), size_of::<R>()], input, handles }
}

/// One for every control code, in an order in which most succeed.
pub fn templates(stock: &Stock) -> Vec<Template> {
    let &Stock { raw, channel, pd, cq, srq, ud, rc, connection, request, path, .. } = stock;
    let page = raw.process.allocate(PAGE as usize, true).addr() as u64;
    let (patience, mgid, segment) = (PATIENCE, [0xff; 16], stock.segment());
    let batch = |queue, request: &[u8]| {
        [UserPost { queue, count: 1, reserved: !0 }.as_bytes(), request, segment.as_bytes()]
            .concat()
    };
    let question = PathRequest {
        port: 1,
        pkey: 0xffff,
        dgid: path.address.dgid,
        patience,
        ..Default::default()
    };
    let group = UserGroup {
        channel,
        mgid,
        patience,
        port: 1,
        pkey: 0xffff,
        join_state: JoinState::FULL,
        reserved: [!0; _],
        ..Default::default()
    };
    let terms = QpConnection { path: path.address, mtu: 1024, reserved: !0, ..Default::default() };
    let attach = UserAttach { qp: ud, mgid, mlid: 0xc001, reserved: [!0; _] };
    let agent = AgentRequest { port: 1, management_class: 9, class_version: 1, oui: 0 };
    let mad = UserMad { channel, address: path.address, qpn: 0, patience };
    let mut send_mad = template::<UserObject>(Ioctl::SEND_MAD, 1, &mad);
    send_mad.input.extend([1, 9, 1, 1].iter().chain(&[0; 20]));
    let attribute =
        UserAttribute { port: 1, attribute: LocalAttribute::PORT_INFO, block: 0, reserved: !0 };
    let change = QpChange { state: QpState::READY_TO_SEND, pkey_index: 0, qkey: 7 };
    let new_qp =
        UserCreateQp { pd, send_cq: cq, receive_cq: cq, srq, request: qp_request(QpKind::RC, 1) };
    let (service_id, reason) = (SERVICE << 32, RejectReason::CONSUMER);
    vec![
        template::<UserOpened>(Ioctl::OPEN, 0, &UserOpen { version: 1, ..Default::default() }),
        template::<PortAttributes>(Ioctl::QUERY_PORT, 0, &UserPort { port: 1, pkey: !0 }),
        template::<PkeyEntry>(Ioctl::FIND_PKEY, 0, &UserPort { port: 1, pkey: 0xffff }),
        template::<UserAttributeData>(Ioctl::QUERY_ATTRIBUTE, 0, &attribute),
        template::<UserObject>(Ioctl::CREATE_CHANNEL, 0, &()),
        template::<UserObject>(Ioctl::WATCH, 1, &channel),
        template::<UserObject>(Ioctl::ALLOC_PD, 0, &()),
        template::<UserRegion>(Ioctl::ALLOCATE, 1, &memory(pd, !0, 100, Access::all())),
        template::<UserRegion>(Ioctl::REGISTER, 1, &memory(pd, page, PAGE, Access::LOCAL_WRITE)),
        template::<AddressHandle>(
            Ioctl::MAKE_ADDRESS,
            1,
            &UserAddress { pd, vector: path.address, reserved: !0 },
        ),
        template::<UserCq>(Ioctl::CREATE_CQ, 1, &UserCreateCq { channel, depth: 4, reserved: !0 }),
        template::<UserSrq>(
            Ioctl::CREATE_SRQ,
            1,
            &UserCreateSrq { pd, capacity: SrqCapacity { receives: 2, segments: 1 } },
        ),
        template::<()>(Ioctl::ARM_SRQ, 1, &UserArmSrq { srq, limit: 1, reserved: !0 }),
        template::<UserQp>(Ioctl::CREATE_QP, 4, &new_qp),
        template::<()>(Ioctl::MODIFY_QP, 1, &UserModifyQp { qp: ud, change }),
        template::<QpState>(Ioctl::QUERY_QP, 1, &ud),
        template::<()>(Ioctl::ATTACH, 1, &attach),
        template::<()>(Ioctl::DETACH, 1, &attach),
        template::<()>(Ioctl::ARM_CQ, 1, &UserArmCq { cq, arm: Arm::NEXT, reserved: !0 }),
        template::<Posted>(Ioctl::POST_DATAGRAMS, 1, &stock.datagram(segment)[..]),
        template::<Posted>(
            Ioctl::POST_RECEIVES,
            1,
            &batch(srq, UserReceive { id: 1, segments: 1, reserved: !0 }.as_bytes())[..],
        ),
        template::<Posted>(
            Ioctl::POST_SENDS,
            1,
            &batch(
                rc[0],
                UserSend { segments: 1, reserved: [!0; _], ..Default::default() }.as_bytes(),
            )[..],
        ),
        template::<UserObject>(Ioctl::QUERY_PATH, 1, &UserQueryPath { channel, request: question }),
        template::<()>(Ioctl::WAIT, 1, &channel),
        template::<UserEvent>(Ioctl::READ, 1, &channel),
        template::<Completion>(Ioctl::POLL_CQ, 1, &cq),
        template::<UserObject>(Ioctl::QUERY_GROUP, 1, &group),
        template::<UserObject>(Ioctl::JOIN, 1, &group),
        template::<UserObject>(
            Ioctl::LISTEN,
            1,
            &UserListen { channel, request: ListenRequest { service_id, ..listening() } },
        ),
        template::<UserObject>(
            Ioctl::ACCEPT,
            3,
            &UserAccept { channel, request, qp: rc[1], offer: UserOffer::default() },
        ),
        send_mad,
        template::<UserObject>(Ioctl::SERVE_CLASS, 1, &UserServe { channel, request: agent }),
        template::<UserObject>(
            Ioctl::CONNECT,
            2,
            &UserConnect {
                channel,
                qp: rc[0],
                service_id,
                path,
                patience,
                reserved: !0,
                ..Default::default()
            },
        ),
        template::<()>(
            Ioctl::CONNECT_QP,
            1,
            &UserConnectQp {
                qp: rc[0],
                connection: terms,
                state: QpState::READY_TO_RECEIVE,
                reserved: [!0; _],
            },
        ),
        template::<()>(Ioctl::RESET_QP, 1, &ud),
        template::<ConnectionInfo>(Ioctl::QUERY_CONNECTION, 1, &connection),
        template::<()>(Ioctl::ESTABLISH, 1, &connection),
        template::<()>(
            Ioctl::REJECT,
            1,
            &UserReject { handle: connection, reason, reserved: [!0; _] },
        ),
        template::<()>(Ioctl::DISCONNECT, 1, &connection),
        template::<UserPartitions>(Ioctl::QUERY_PARTITIONS, 0, &()),
        template::<()>(
            Ioctl::SET_PARTITION,
            0,
            &UserPartition { pkey: 5, present: false, reserved: !0 },
        ),
        template::<()>(Ioctl::RESCAN, 0, &()),
        template::<()>(Ioctl::DESTROY, 1, &stock.listener),
    ]
}

struct Spoiler {
    rng: Rng,
    stock: Stock,
    templates: Vec<Template>,
    /// Handles that were this open's, and those of another.
    strangers: Vec<u64>,
    /// Addresses at which a page cannot be locked for writing.
    bad_addresses: Vec<u64>,
    is_administrator: bool,
}

/// A request, the room for its output, and the `NTSTATUS` that refuses it.
type Spoiled = (Ioctl, Vec<u8>, usize, i32);

fn patch(input: &mut [u8], offset: usize, value: impl Immutable + IntoBytes) {
    value.write_to_prefix(&mut input[offset..]).expect("the member is in the input");
}

impl Spoiler {
    fn new(seed: u64, is_administrator: bool) -> Result<Self> {
        let (stock, other) = (Stock::new(1)?, Stock::new(2)?);
        let raw @ Raw { process, .. } = stock.raw;
        let stale = [Ioctl::CREATE_CHANNEL, Ioctl::ALLOC_PD].map(|it| raw.create(it, &()).unwrap());
        stale.into_iter().try_for_each(|handle| raw.destroy(handle))?;
        // These take the stale ones' places.
        raw.create(Ioctl::CREATE_CHANNEL, &()).and(raw.create(Ioctl::ALLOC_PD, &()))?;
        let Stock { channel, pd, cq, srq, ud, connection, request, .. } = other;
        let strangers = [&stale[..], &[channel, pd, cq, srq, ud, connection, request]].concat();
        let [freed, read_only, last] =
            [true, false, true].map(|it| process.allocate(PAGE as usize, it));
        process.free(freed);
        let mut bad_addresses =
            [freed, read_only, last.wrapping_add(4)].map(|it| it.addr() as u64).to_vec();
        bad_addresses.extend([4, 0xffff_f780_0000_0004, 0x7fff_ffff_f000, !3]);
        let (rng, templates) = (Rng::with_seed(seed), templates(&stock));
        Ok(Self { rng, stock, templates, strangers, bad_addresses, is_administrator })
    }

    fn pick(&mut self, suits: impl Fn(&Template) -> bool) -> Template {
        let suitable: Vec<_> = self.templates.iter().filter(|it| suits(it)).collect();
        suitable[self.rng.usize(..suitable.len())].clone()
    }

    fn pick_of(&mut self, ioctls: &[Ioctl]) -> Template {
        self.pick(|template| ioctls.contains(&template.ioctl))
    }

    fn next(&mut self) -> Spoiled {
        let kind = self.rng.u8(..20);
        let (Template { ioctl, input, least: [_, room], .. }, status) = match kind {
            0..5 => (self.shorten(), Status::SHORT_BUFFER),
            5..13 => self.misname(),
            13..16 => self.overflow(),
            16..18 => self.misplace(),
            18 => self.garble(),
            _ => return self.miscode(),
        };
        (ioctl, input, room, code(status))
    }

    fn shorten(&mut self) -> Template {
        let side = self.rng.usize(..2);
        let mut it = self.pick(|it| it.least[side] > 0);
        let length = self.rng.usize(..it.least[side]);
        if side == 0 {
            it.input.truncate(length)
        } else {
            it.least[1] = length
        }
        it
    }

    fn misname(&mut self) -> (Template, Status) {
        let mut it = self.pick(|it| it.handles > 0);
        let offset = 8 * self.rng.usize(..it.handles);
        let own = u64::from_le_bytes(it.input[offset..][..8].try_into().unwrap());
        let handle = match self.rng.u8(..4) {
            0 => self.rng.u64(1 << 62..),
            1 => own ^ 1 << self.rng.u8(..64),
            // Nothing else takes a region.
            2 if it.ioctl != Ioctl::DESTROY => self.stock.region.handle,
            _ => self.strangers[self.rng.usize(..self.strangers.len())],
        };
        patch(&mut it.input, offset, handle);
        let is_denied =
            !self.is_administrator && matches!(it.ioctl, Ioctl::SEND_MAD | Ioctl::SERVE_CLASS);
        (it, if is_denied { Status::ACCESS_DENIED } else { Status::INVALID_HANDLE })
    }

    fn overflow(&mut self) -> (Template, Status) {
        use std::mem::offset_of as at;
        const POST: usize = size_of::<UserPost>();
        const CAPACITY: usize = at!(UserCreateQp, request.capacity);
        let (short, quota) = (Status::SHORT_BUFFER, Status::QUOTA_EXCEEDED);
        let counts = [
            (Ioctl::POST_SENDS, at!(UserPost, count), short),
            (Ioctl::POST_SENDS, POST + at!(UserSend, segments), short),
            (Ioctl::POST_SENDS, POST + at!(UserSend, inline_bytes), short),
            (Ioctl::POST_DATAGRAMS, POST + at!(UserDatagram, segments), short),
            (Ioctl::POST_RECEIVES, POST + at!(UserReceive, segments), short),
            (Ioctl::CREATE_CQ, at!(UserCreateCq, depth), quota),
            (Ioctl::CREATE_SRQ, at!(UserCreateSrq, capacity.receives), quota),
            (Ioctl::CREATE_SRQ, at!(UserCreateSrq, capacity.segments), quota),
            (Ioctl::CREATE_QP, CAPACITY + at!(QpCapacity, sends), quota),
            (Ioctl::CREATE_QP, CAPACITY + at!(QpCapacity, send_segments), quota),
            (Ioctl::CREATE_QP, CAPACITY + at!(QpCapacity, inline_bytes), quota),
        ];
        let Some(&(ioctl, offset, status)) = counts.get(self.rng.usize(..counts.len() + 4)) else {
            let mut it = self.pick_of(&[Ioctl::ALLOCATE, Ioctl::REGISTER]);
            let length =
                [0, 1 << 31, 1 << 32 | PAGE, !0, self.rng.u64(1 << 31..)][self.rng.usize(..5)];
            patch(&mut it.input, at!(UserMemory, length), length);
            return (it, Status::INVALID_PARAMETER);
        };
        let mut it = self.pick_of(&[ioctl]);
        patch(
            &mut it.input,
            offset,
            [!0, 1 << 28, 1 << 31, self.rng.u32(1 << 28..)][self.rng.usize(..4)],
        );
        (it, status)
    }

    /// These raise the exception that the drivers' C catches.
    fn misplace(&mut self) -> (Template, Status) {
        let mut it = self.pick_of(&[Ioctl::OPEN, Ioctl::REGISTER]);
        let address = self.bad_addresses[self.rng.usize(..self.bad_addresses.len())];
        // The last word of a page's worth from there is as bad as the page.
        let word = address.checked_add(PAGE - 4).filter(|_| address > PAGE).unwrap_or(address);
        patch(&mut it.input, 8, if it.ioctl == Ioctl::OPEN { word } else { address });
        (it, Status::BAD_ADDRESS)
    }

    /// A member gets a value that its type or its range lacks.
    fn garble(&mut self) -> (Template, Status) {
        use std::mem::offset_of as at;
        let members = [
            (Ioctl::MAKE_ADDRESS, at!(UserAddress, vector.global)),
            (Ioctl::MAKE_ADDRESS, at!(UserAddress, vector.sl)),
            (Ioctl::CONNECT, at!(UserConnect, has_ip)),
            (Ioctl::JOIN, at!(UserGroup, create)),
            (Ioctl::SET_PARTITION, at!(UserPartition, present)),
            (Ioctl::QUERY_PORT, at!(UserPort, port)),
            (Ioctl::QUERY_ATTRIBUTE, at!(UserAttribute, attribute)),
            (Ioctl::ALLOCATE, at!(UserMemory, access)),
            (Ioctl::ARM_CQ, at!(UserArmCq, arm)),
            (Ioctl::CREATE_QP, at!(UserCreateQp, request.kind)),
        ];
        let (ioctl, offset) = members[self.rng.usize(..members.len())];
        let mut it = self.pick_of(&[ioctl]);
        it.input[offset] = self.rng.u8(16..);
        (it, Status::INVALID_PARAMETER)
    }

    fn miscode(&mut self) -> Spoiled {
        let it = self.pick(|_| true);
        if self.rng.bool() {
            (Ioctl(it.ioctl.0 | self.rng.u32(1..4)), Vec::new(), 0, STATUS_INVALID_DEVICE_REQUEST)
        } else {
            (Ioctl(it.ioctl.0 ^ 1 << self.rng.u8(10..32)), it.input, 64, code(Status::UNSUPPORTED))
        }
    }

    /// Sends requests that are in order or have a few bytes changed, and so may do anything, while
    /// another thread closes the open.
    fn race_with_closing(&mut self) {
        let (raw, mut output) = (self.stock.raw, [0; 512]);
        let Template { input: wait, .. } = self.pick_of(&[Ioctl::WAIT]);
        let waiter = raw.process.spawn("waiter", move || {
            while raw.control(Ioctl::WAIT, &wait, &mut []) != Err(STATUS_INVALID_HANDLE) {
                raw.process.sleep(Duration::from_millis(50));
            }
        });
        let (last, mut closer) = (self.rng.usize(..400), None);
        for count in 0.. {
            if count == last {
                closer = Some(raw.process.spawn("closer", move || raw.close()));
            }
            let Template { ioctl, mut input, .. } = self.pick(|it| it.ioctl != Ioctl::WAIT);
            for _ in 0..self.rng.usize(..3).min(input.len()) {
                let at = self.rng.usize(..input.len());
                input[at] = [0, 1, 0x7f, 0xff, self.rng.u8(..)][self.rng.usize(..5)];
            }
            if raw.control(ioctl, &input, &mut output) == Err(STATUS_INVALID_HANDLE) {
                break;
            }
        }
        closer.into_iter().chain([waiter]).for_each(|thread| raw.process.join(thread));
    }
}

fn half_a_million(kind: Kind) -> Result<()> {
    let mut site = Site::new(kind, Options::default())?;
    for seed in 0..ROUNDS {
        let (administrator, is_32_bit) = (seed % 2 == 0, seed % 3 == 0);
        let round = site.run_raw(ProcessOptions { administrator, is_32_bit, ..USER }, move || {
            let (mut spoiler, mut output) = (Spoiler::new(seed, administrator)?, [0; 512]);
            for _ in 0..SPOILED_IN_A_ROUND {
                let (ioctl, input, room, refusal) = spoiler.next();
                let outcome = spoiler.stock.raw.control(ioctl, &input, &mut output[..room]);
                anyhow::ensure!(
                    outcome == Err(refusal),
                    "{ioctl:?} {input:x?}: {outcome:x?}, not {refusal:x}"
                );
            }
            spoiler.race_with_closing();
            Ok(())
        });
        round.with_context(|| format!("seed {seed}"))?;
    }
    // Nothing has made the HCA fail, or kept it from working.
    site.run(USER, |adapter| connected(&adapter).map(drop))?;
    assert!(!ribs_tests::traced(&site.world, "alpha", &["resetting the card"]));
    site.world.unload()
}

#[test]
fn half_a_million_malformed_requests_to_a_card_end_cleanly() -> Result<()> {
    half_a_million(Kind::Card)
}

#[test]
fn half_a_million_malformed_requests_to_the_software_hca_end_cleanly() -> Result<()> {
    half_a_million(Kind::Soft)
}

#[test]
fn the_requests_that_are_spoiled_were_in_order_and_cover_every_code() -> Result<()> {
    on_both_hcas(|site| {
        site.run_raw(ADMINISTRATOR, || {
            let stock = Stock::new(SERVICE)?;
            let (templates, mut refused) = (templates(&stock), Vec::new());
            let mut codes: Vec<_> = templates.iter().map(|it| it.ioctl.0).collect();
            codes.sort_unstable();
            assert!(codes.into_iter().eq((Ioctl::OPEN.0..=Ioctl::RESCAN.0).step_by(4)));
            for Template { ioctl, input, least: [_, room], .. } in templates {
                stock.raw.process.sleep(Duration::from_millis(20));
                let outcome = stock.raw.control(ioctl, &input, &mut vec![0; room]);
                refused.extend(outcome.err().map(|status| (ioctl, status)));
            }
            let expected = [
                (Ioctl::OPEN, Status::INVALID_STATE),
                // Its reply was confirmed just before.
                (Ioctl::REJECT, Status::INVALID_STATE),
                (Ioctl::SET_PARTITION, Status::NOT_FOUND),
            ];
            assert_eq!(refused, expected.map(|(ioctl, status)| (ioctl, code(status))));
            Ok(())
        })
    })
}

/// Each place that allocates for a request fails in turn.
#[test]
fn a_failed_allocation_stops_nothing_and_leaks_nothing() -> Result<()> {
    on_both_hcas(|site| {
        let seen = std::rc::Rc::new(std::cell::RefCell::new(std::collections::HashSet::new()));
        loop {
            let sites = seen.clone();
            let is_new =
                move |site: &ribs_sim_kernel::CallSite| sites.borrow_mut().insert(site.to_string());
            let trigger = site.world[site.machine].fail_allocation(0).only_where(is_new);
            let raw = site.run_raw(ADMINISTRATOR, || {
                let stock = Stock::new(SERVICE)?;
                for Template { ioctl, input, .. } in templates(&stock) {
                    if ioctl != Ioctl::RESCAN {
                        _ = stock.raw.control(ioctl, &input, &mut [0; 512]);
                    }
                }
                Ok(())
            });
            let library = site.run(USER, |adapter| connected(&adapter).map(drop));
            if trigger.site().is_none() {
                site.world[site.machine].fail_allocation(u64::MAX);
                assert!(seen.borrow().len() > 60);
                return raw.and(library);
            }
            // A stop of the machine is an error from here on.
            site.world.run_for(Duration::from_secs(1))?;
        }
    })
}
