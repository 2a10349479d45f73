//! What the transport engine does to a QP's queues and to memory.

use ribs_infinihost::{
    cq::{RECEIVE_ERROR, Syndrome},
    mr::Access,
    wqe::SendOpcode,
};
use ribs_sim_base::pci::Host;
use ribs_transport::{self as transport, Atomic, Remote, Target};
use ribs_wire::packet::Packet;

use crate::{
    Hca,
    error::{Error, Result, require},
    memory::Place,
    qp::Qp,
    receive::ReceiveWqe,
    send::SendWqe,
};

pub(crate) fn syndrome(error: transport::Error) -> Syndrome {
    use transport::Error as E;
    match error {
        E::LocalLength => Syndrome::LOCAL_LENGTH,
        E::LocalOperation => Syndrome::LOCAL_QP_OPERATION,
        E::LocalProtection => Syndrome::LOCAL_PROTECTION,
        E::LocalAccess => Syndrome::LOCAL_ACCESS,
        E::Flushed => Syndrome::FLUSHED,
        E::BadResponse => Syndrome::BAD_RESPONSE,
        E::RemoteInvalidRequest => Syndrome::REMOTE_INVALID_REQUEST,
        E::RemoteAccess => Syndrome::REMOTE_ACCESS,
        E::RemoteOperation => Syndrome::REMOTE_OPERATION,
        E::RetryExceeded => Syndrome::RETRY_EXCEEDED,
        E::RnrRetryExceeded => Syndrome::RNR_RETRY_EXCEEDED,
    }
}

impl Hca {
    /// Traces an error that the card itself has found, and names it for the engine.
    pub(crate) fn refuse_connected(
        &self,
        qp: &Qp,
        syndrome: Syndrome,
        why: &str,
    ) -> transport::Error {
        self.refuse_work(qp, "request", syndrome, why);
        match syndrome {
            Syndrome::LOCAL_LENGTH => transport::Error::LocalLength,
            Syndrome::LOCAL_PROTECTION => transport::Error::LocalProtection,
            _ => transport::Error::LocalOperation,
        }
    }
}

/// One spell of the engine's work on a QP.
pub(crate) struct Session<'a> {
    pub hca: &'a mut Hca,
    pub qp: &'a mut Qp,
    host: &'a mut dyn Host,
    /// The packet that has arrived.
    packet: Option<&'a Packet<'a>>,
    /// An error that stops the card, which the engine has no way to pass on.
    fatal: Option<Error>,
}

impl<'a> Session<'a> {
    pub fn new(
        hca: &'a mut Hca,
        host: &'a mut dyn Host,
        qp: &'a mut Qp,
        packet: Option<&'a Packet<'a>>,
    ) -> Self {
        Self { hca, qp, host, packet, fatal: None }
    }

    pub fn end(self) -> Result {
        self.fatal.map_or(Ok(()), Err)
    }

    pub fn gather(
        &mut self,
        wqe: &SendWqe,
        offset: u32,
        data: &mut [u8],
    ) -> std::result::Result<(), transport::Error> {
        let result = wqe.data.read(&mut self.hca.memory, self.host, offset.into(), data);
        self.check(result)
    }

    /// Stores what a read or an atomic has fetched, the latter in the host's byte order.
    pub fn store(
        &mut self,
        wqe: &SendWqe,
        offset: u32,
        data: &[u8],
    ) -> std::result::Result<(), transport::Error> {
        let mut data = data.to_vec();
        if wqe.opcode != SendOpcode::RDMA_READ {
            data.reverse();
        }
        let result = wqe.data.write(&mut self.hca.memory, self.host, offset.into(), &data);
        self.check(result)
    }

    fn check<T>(&mut self, result: Result<T>) -> std::result::Result<T, transport::Error> {
        result.map_err(|error| match error {
            Error::Work(syndrome, why) => self.hca.refuse_connected(self.qp, syndrome, &why),
            fatal => {
                self.fatal.get_or_insert(fatal);
                transport::Error::LocalOperation
            }
        })
    }

    /// Makes a peer's access, if the QP allows its kind.
    fn access<T>(
        &mut self,
        at: Remote,
        access: Access,
        work: impl FnOnce(&mut Hca, &mut dyn Host, Place) -> Result<T>,
    ) -> Option<T> {
        let context = &self.qp.context;
        let is_enabled = match access {
            Access::REMOTE_READ => context.remote_read(),
            Access::REMOTE_WRITE => context.remote_write(),
            _ => context.remote_atomic(),
        };
        let place = Place { key: at.rkey, pd: context.pd(), address: at.address };
        let result = (|| {
            require!(is_enabled, Work(LOCAL_PROTECTION), "the QP lacks {access:?}");
            work(self.hca, self.host, place)
        })();
        self.check(result).ok()
    }
}

impl Target for Session<'_> {
    type Receive = ReceiveWqe;

    fn take_receive(&mut self) -> Option<ReceiveWqe> {
        let result = self.hca.fetch_receive(self.host, self.qp);
        self.check(result).ok()?
    }

    fn scatter(
        &mut self,
        wqe: &ReceiveWqe,
        offset: u32,
        data: &[u8],
    ) -> std::result::Result<(), transport::Error> {
        let result = wqe.data.write(&mut self.hca.memory, self.host, offset.into(), data);
        self.check(result)
    }

    fn complete(&mut self, wqe: ReceiveWqe, result: std::result::Result<u32, transport::Error>) {
        let packet = self.packet.expect("a receive ends when a packet arrives");
        let result = match result {
            Ok(length) => {
                let cqe = self.hca.describe(self.qp.port(), packet, &wqe, length);
                let cqe = cqe.with_remote_qpn(self.qp.context.remote_qpn());
                self.hca.complete_on(self.host, self.qp, cqe, packet.bth.solicited())
            }
            Err(error) => {
                self.hca.fail_wqe(self.host, self.qp, RECEIVE_ERROR, wqe.address, syndrome(error))
            }
        };
        self.fatal = self.fatal.take().or(result.err());
    }

    fn permits(&mut self, at: Remote, length: u32, access: transport::Access) -> bool {
        let access = match access {
            transport::Access::Read => Access::REMOTE_READ,
            transport::Access::Write => Access::REMOTE_WRITE,
        };
        self.access(at, access, |hca, host, place| {
            hca.memory.check(host, place, length.into(), access)
        })
        .is_some()
    }

    fn read(&mut self, at: Remote, data: &mut [u8]) -> bool {
        let access = Access::REMOTE_READ;
        self.access(at, access, |hca, host, place| hca.memory.read_bytes(host, place, access, data))
            .is_some()
    }

    fn write(&mut self, at: Remote, data: &[u8]) -> bool {
        let access = Access::REMOTE_WRITE;
        self.access(at, access, |hca, host, place| hca.memory.write(host, place, access, data))
            .is_some()
    }

    fn atomic(&mut self, at: Remote, operation: Atomic) -> Option<u64> {
        self.access(at, Access::ATOMIC, |hca, host, place| {
            let mut word = [0; 8];
            hca.memory.read_bytes(host, place, Access::ATOMIC, &mut word)?;
            let original = u64::from_le_bytes(word);
            hca.memory.write(
                host,
                place,
                Access::ATOMIC,
                &operation.apply(original).to_le_bytes(),
            )?;
            Ok(original)
        })
    }
}
