//! IOCTLs as a C program sends them.

use anyhow::{Context, Result};
use ibbus::{Status, upper::*, user::*, verbs::*};
use ribs_sim_kernel::{FileHandle, Process, ProcessOptions};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use crate::rig::*;

pub const PAGE: u64 = 4096;

#[derive(Clone, Copy)]
pub struct Raw {
    pub process: Process,
    pub file: FileHandle,
}

/// The `NTSTATUS` that stands for a status.
pub fn code(status: Status) -> i32 {
    (USER_ERROR_BASE | status.0).cast_signed()
}

impl Site {
    /// Runs a program that can lock only what it has allocated.
    pub fn run_raw<T: 'static>(
        &mut self,
        options: ProcessOptions,
        main: impl FnOnce() -> Result<T> + 'static,
    ) -> Result<T> {
        let process = self.world[self.machine].create_process("a C program", options);
        let task = self.world[self.machine].spawn_in(process, "main", main);
        self.world.finish_program(self.machine, process, &task)?
    }
}

impl Raw {
    /// Before [`Ioctl::OPEN`].
    pub fn file() -> Result<Self, i32> {
        let process = Process::current().expect("this is a program");
        process.open(r"\\.\Ribs0").map(|file| Self { process, file })
    }

    pub fn open() -> Result<Self> {
        let raw = Self::file().ok().context("cannot open the device")?;
        raw.call::<UserOpened>(Ioctl::OPEN, &UserOpen { version: 1, ..UserOpen::default() })?;
        Ok(raw)
    }

    pub fn close(self) {
        self.process.close(self.file);
    }

    /// A request that pends is cancelled after a moment.
    pub fn control(self, ioctl: Ioctl, input: &[u8], output: &mut [u8]) -> Result<usize, i32> {
        self.process.control(self.file, ioctl.0, input, output, SOON)
    }

    pub fn call<R: TryFromBytes>(
        self,
        ioctl: Ioctl,
        input: &(impl Immutable + IntoBytes + ?Sized),
    ) -> ibbus::Result<R> {
        let mut output = vec![0; size_of::<R>()];
        match self.control(ioctl, input.as_bytes(), &mut output) {
            Ok(written) => Ok(R::try_read_from_bytes(&output[..written]).expect("a reply")),
            Err(failure) => Err(Status(failure.cast_unsigned() ^ USER_ERROR_BASE)),
        }
    }

    pub fn create(self, ioctl: Ioctl, input: &(impl Immutable + IntoBytes)) -> ibbus::Result<u64> {
        let mut output = [0; 512];
        match self.control(ioctl, input.as_bytes(), &mut output) {
            // Every such reply starts with the handle.
            Ok(_) => Ok(u64::from_le_bytes(output[..8].try_into().unwrap())),
            Err(failure) => Err(Status(failure.cast_unsigned() ^ USER_ERROR_BASE)),
        }
    }

    pub fn destroy(self, handle: u64) -> ibbus::Result {
        self.call(Ioctl::DESTROY, &handle)
    }

    /// Waits for a channel's next event.
    pub fn event<T: TryFromBytes>(self, channel: u64) -> Result<T> {
        self.call::<()>(Ioctl::WAIT, &channel)?;
        let mut output = [0; 512];
        self.control(Ioctl::READ, channel.as_bytes(), &mut output).ok().context("cannot read")?;
        let (event, data) = UserEvent::try_read_from_prefix(&output).ok().context("no event")?;
        event.status.ok()?;
        Ok(T::try_read_from_prefix(data).ok().context("bad data")?.0)
    }
}

pub fn memory(pd: u64, address: u64, length: u64, access: Access) -> UserMemory {
    UserMemory { pd, address, length, access, reserved: !0 }
}

/// An open with an object of every kind that any user may have.
#[derive(Clone, Copy)]
pub struct Stock {
    pub raw: Raw,
    pub channel: u64,
    pub pd: u64,
    pub region: UserRegion,
    pub cq: u64,
    pub srq: u64,
    /// Ready to Send, on port 1.
    pub ud: u64,
    /// In Init, on ports 1 and 2.
    pub rc: [u64; 2],
    pub listener: u64,
    /// It has asked the listener, and `request` is what came there.
    pub connection: u64,
    pub request: u64,
    /// From port 1 to port 2.
    pub path: Path,
}

impl Stock {
    pub fn new(service_id: u64) -> Result<Self> {
        let raw = Raw::open()?;
        let (channel, pd) =
            (raw.create(Ioctl::CREATE_CHANNEL, &())?, raw.create(Ioctl::ALLOC_PD, &())?);
        let region = raw.call(Ioctl::ALLOCATE, &memory(pd, !0, PAGE, Access::all()))?;
        let cq =
            raw.create(Ioctl::CREATE_CQ, &UserCreateCq { channel, depth: 64, reserved: !0 })?;
        let capacity = SrqCapacity { receives: 8, segments: 1 };
        let srq = raw.create(Ioctl::CREATE_SRQ, &UserCreateSrq { pd, capacity })?;
        let qp = |kind, port, states: &[QpState]| {
            let wish = UserCreateQp {
                pd,
                send_cq: cq,
                receive_cq: cq,
                srq: 0,
                request: qp_request(kind, port),
            };
            let qp = raw.create(Ioctl::CREATE_QP, &wish)?;
            for &state in states {
                let change = QpChange { state, pkey_index: 0, qkey: 7 };
                raw.call::<()>(Ioctl::MODIFY_QP, &UserModifyQp { qp, change })?;
            }
            Ok::<_, Status>(qp)
        };
        let ud =
            qp(QpKind::UD, 1, &[QpState::INIT, QpState::READY_TO_RECEIVE, QpState::READY_TO_SEND])?;
        let rc = |port| qp(QpKind::RC, port, &[QpState::INIT]);

        let far: PortAttributes = raw.call(Ioctl::QUERY_PORT, &UserPort { port: 2, pkey: 0 })?;
        let (dgid, patience) = (far.gid, PATIENCE);
        let request = PathRequest { port: 1, pkey: 0xffff, dgid, patience, ..Default::default() };
        raw.create(Ioctl::QUERY_PATH, &UserQueryPath { channel, request })?;
        let path = raw.event(channel)?;
        let request = ListenRequest { service_id, ..listening() };
        let listener = raw.create(Ioctl::LISTEN, &UserListen { channel, request })?;
        let wish = UserConnect {
            channel,
            qp: rc(1)?,
            service_id,
            path,
            patience,
            reserved: !0,
            ..Default::default()
        };
        let connection = raw.create(Ioctl::CONNECT, &wish)?;
        let UserIncoming { handle: request, .. } = raw.event(channel)?;
        let rc = [rc(1)?, rc(2)?];
        Ok(Self { raw, channel, pd, region, cq, srq, ud, rc, listener, connection, request, path })
    }

    pub fn segment(&self) -> Segment {
        Segment { address: self.region.info.address, length: 64, key: self.region.info.keys.local }
    }

    /// A batch of one datagram from the UD QP to port 2.
    pub fn datagram(&self, segment: Segment) -> Vec<u8> {
        let (address, flags, reserved) = (self.path.address, SendFlags::SIGNALED, !0);
        let send =
            UserDatagram { id: 1, address, qpn: 9, qkey: 7, flags, immediate: 0, segments: 1 };
        let batch = UserPost { queue: self.ud, count: 1, reserved };
        [batch.as_bytes(), send.as_bytes(), segment.as_bytes()].concat()
    }
}
