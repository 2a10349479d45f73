//! An open's life, and the way from a control code to its handler.

use ibbus::{
    Passive, Result, Status,
    lower::RegisteredHca,
    upper::{Client, Interface, MAX_MAD_SIZE},
    user::*,
    verbs::bypass::{Bypass, Context},
};
use triomphe::Arc;

use crate::{
    Call, Host, Mailbox, Mappable, Resource, events::Relay, handles::Handles, memory,
    objects::Entry, require,
};

/// Owns the mappings that belong to no object.
const OPEN_ITSELF: u64 = 0;

/// The longest MAD, and what comes with it.
const MAX_BUFFER: usize = MAX_MAD_SIZE + 4096;

/// What an open holds of its HCA.
pub struct Session<H: Host> {
    pub(crate) host: Arc<H>,
    pub(crate) objects: Handles<Entry<H>>,
    pub(crate) client: Client,
    /// If the program posts and polls by itself.
    pub(crate) context: Option<Context>,
    pub(crate) bypass: Option<Bypass>,
    pub(crate) hca: RegisteredHca,
    interface: Interface,
}

/// Serves any request but [`Ioctl::WAIT`], and returns the length of its output.
pub fn serve<H: Host>(host: &Arc<H>, passive: &Passive, call: &mut Call<'_>) -> Result<usize> {
    require(call.buffer.len() <= MAX_BUFFER, Status::LIMIT_REACHED)?;
    let widen = call.widener();
    match call.code {
        Ioctl::OPEN => call.serve(|it: &UserOpen, _| {
            open(host, passive, &UserOpen { lost: widen(it.lost), ..*it })
        }),
        Ioctl::REGISTER => call.serve(|it: &UserMemory, _| {
            memory::register(host, passive, &UserMemory { address: widen(it.address), ..*it })
        }),
        _ => in_session(host, passive, |session| session.dispatch(passive, call)),
    }
}

/// Unless the HCA is lost. A request that fails for that has first freed all that the open held, so
/// its caller may reuse its memory.
fn unless_lost<H: Host, R>(
    host: &Arc<H>,
    passive: &Passive,
    f: impl FnOnce(&mut Option<Session<H>>) -> Result<R>,
) -> Result<R> {
    host.session(passive, |session| {
        if host.mailbox(|mailbox| mailbox.is_closed()) {
            Session::end(session, passive);
            return Err(Status::LOST);
        }
        f(session)
    })
}

pub(crate) fn in_session<H: Host, R>(
    host: &Arc<H>,
    passive: &Passive,
    f: impl FnOnce(&mut Session<H>) -> Result<R>,
) -> Result<R> {
    unless_lost(host, passive, |session| f(session.as_mut().ok_or(Status::INVALID_STATE)?))
}

fn open<H: Host>(host: &Arc<H>, passive: &Passive, request: &UserOpen) -> Result<UserOpened> {
    require((1..=USER_VERSION).contains(&request.version), Status::UNKNOWN_VERSION)?;
    let flag = (request.lost != 0).then(|| host.lock_flag(passive, request.lost)).transpose()?;
    unless_lost(host, passive, |slot| {
        require(slot.is_none(), Status::INVALID_STATE)?;
        let session = slot.insert(Session::new(host, passive)?);
        let mut opened = UserOpened {
            attributes: session.hca.hca().attributes(),
            version: USER_VERSION,
            memory_limit: host.account().limit(Resource::Memory),
            administrator: host.is_administrator(),
            ..UserOpened::default()
        };
        if let Err(status) = session.open_context(passive, request.queue_format, &mut opened) {
            host.unmap(passive, OPEN_ITSELF);
            slot.take().into_iter().for_each(Session::close);
            return Err(status);
        }
        flag.into_iter().for_each(|flag| host.keep_flag(passive, flag));
        Ok(opened)
    })
}

impl<H: Host> Session<H> {
    #[inline(never)]
    fn new(host: &Arc<H>, passive: &Passive) -> Result<Self> {
        let (hca, interface) = host.edges()?;
        let client = interface.open(passive, Relay(host.clone()))?;
        let (host, objects, bypass) = (host.clone(), Handles::new(), hca.bypass());
        Ok(Self { host, objects, client, context: None, bypass, hca, interface })
    }

    #[inline(never)]
    #[expect(unsafe_code, reason = "it maps the doorbells")]
    fn open_context(&mut self, passive: &Passive, format: u32, opened: &mut UserOpened) -> Result {
        let is_granted = |bypass: &&Bypass| bypass.format() == format && self.host.may_map();
        let Some(bypass) = self.bypass.as_ref().filter(is_granted) else {
            return Ok(());
        };
        let host = self.host.clone();
        let (context, doorbells) = bypass.open(passive, move |passive| {
            host.lose();
            host.revoke(passive);
        })?;
        self.context = Some(context);
        let (physical, length) = (doorbells.registers, doorbells.length);
        let registers = Mappable::Registers { physical, length };
        // SAFETY: they are the context's, which revokes them before they go.
        opened.doorbells.address = unsafe { self.host.map(passive, OPEN_ITSELF, registers) }?;
        opened.doorbells.length = length as u64;
        // SAFETY: they are the context's, which is dropped only after an unmapping or a revocation.
        opened.records = unsafe { self.share(passive, OPEN_ITSELF, doorbells.records) }?;
        opened.queue_format = format;
        Ok(())
    }

    /// Frees all that an open holds, once its mailbox is closed. Nothing then uses the HCA.
    #[inline(never)]
    pub fn end(slot: &mut Option<Self>, passive: &Passive) {
        if let Some(session) = slot.take() {
            session.host.revoke(passive);
            session.close();
        }
    }

    #[inline(never)]
    fn close(self) {
        let Self { host, mut objects, client, context, interface, .. } = self;
        // After this nothing is added to the mailbox but by the CQs, which go next.
        drop(client);
        objects.clear();
        drop(host.mailbox(Mailbox::take_all));
        drop((context, interface));
    }

    pub(crate) fn require_administrator(&self) -> Result {
        require(self.host.is_administrator(), Status::ACCESS_DENIED)
    }

    /// A Q_Key with its top bit set lets a QP speak to the subnet's managers (IBA 10.2.5).
    pub(crate) fn check_qkey(&self, qkey: u32) -> Result {
        if qkey >> 31 == 0 { Ok(()) } else { self.require_administrator() }
    }

    fn dispatch(&mut self, passive: &Passive, call: &mut Call<'_>) -> Result<usize> {
        match call.code {
            Ioctl::QUERY_PORT => call.serve(|it: &UserPort, _| self.client.query_port(it.port)),
            Ioctl::FIND_PKEY => {
                call.serve(|it: &UserPort, _| self.client.find_pkey(it.port, it.pkey))
            }
            Ioctl::QUERY_ATTRIBUTE => call.serve(|it, _| self.query_attribute(passive, it)),
            Ioctl::DESTROY => {
                call.serve(|it: &UserObject, _| self.remove(passive, it.handle).map(drop))
            }

            Ioctl::CREATE_CHANNEL => call.serve(|(), _| self.create_channel(passive)),
            Ioctl::READ => self.read(passive, call),
            Ioctl::WATCH => call.serve(|it: &UserObject, _| self.watch(passive, it.handle)),

            Ioctl::ALLOC_PD => call.serve(|(), _| self.alloc_pd(passive)),
            Ioctl::ALLOCATE => call.serve(|it, _| self.allocate(passive, it)),
            Ioctl::MAKE_ADDRESS => {
                call.serve(|it: &UserAddress, _| self.get(it.pd)?.pd()?.make_address(&it.vector))
            }
            Ioctl::CREATE_CQ => call.serve(|it, _| self.create_cq(passive, it)),
            Ioctl::CREATE_SRQ => call.serve(|it, _| self.create_srq(passive, it)),
            Ioctl::ARM_SRQ => {
                call.serve(|it: &UserArmSrq, _| self.get(it.srq)?.srq()?.srq.arm(passive, it.limit))
            }
            Ioctl::CREATE_QP => call.serve(|it, _| self.create_qp(passive, it)),
            Ioctl::MODIFY_QP => call.serve(|it, _| self.modify_qp(passive, it)),
            Ioctl::CONNECT_QP => call.serve(|it, _| self.connect_qp(passive, it)),
            Ioctl::RESET_QP => call.serve(|it: &UserObject, _| self.reset_qp(passive, it.handle)),
            Ioctl::QUERY_QP => {
                call.serve(|it: &UserObject, _| self.get(it.handle)?.qp()?.qp.state(passive))
            }
            Ioctl::ATTACH => call.serve(|it, _| self.attach(passive, it)),
            Ioctl::DETACH => call.serve(|it, _| self.detach(passive, it)),

            Ioctl::POLL_CQ => self.poll_cq(call),
            Ioctl::ARM_CQ => call.serve(|it, _| self.arm_cq(it)),
            Ioctl::POST_SENDS => call.serve(|it, rest| self.post_sends(it, rest)),
            Ioctl::POST_DATAGRAMS => call.serve(|it, rest| self.post_datagrams(it, rest)),
            Ioctl::POST_RECEIVES => call.serve(|it, rest| self.post_receives(it, rest)),

            Ioctl::QUERY_PATH => call.serve(|it, _| self.query_path(it)),
            Ioctl::QUERY_GROUP => call.serve(|it, _| self.query_group(it)),
            Ioctl::JOIN => call.serve(|it, _| self.join(passive, it)),
            Ioctl::SEND_MAD => call.serve(|it, mad| self.send_mad(it, mad)),
            Ioctl::SERVE_CLASS => call.serve(|it, _| self.serve_class(passive, it)),

            Ioctl::LISTEN => call.serve(|it, _| self.listen(passive, it)),
            Ioctl::CONNECT => call.serve(|it, data| self.connect(passive, it, data)),
            Ioctl::ACCEPT => call.serve(|it, data| self.accept(passive, it, data)),
            Ioctl::ESTABLISH => call.serve(|it: &UserObject, data| {
                self.get(it.handle)?.connection()?.establish(passive, data)
            }),
            Ioctl::REJECT => call.serve(|it, data| self.reject(passive, it, data)),
            Ioctl::DISCONNECT => call.serve(|it: &UserObject, _| {
                self.get(it.handle)?.connection().map(|connection| connection.disconnect())
            }),
            Ioctl::QUERY_CONNECTION => {
                call.serve(|it: &UserObject, _| self.get(it.handle)?.connection()?.info())
            }

            Ioctl::QUERY_PARTITIONS => call.serve(|(), _| self.host.partitions(passive)),
            Ioctl::SET_PARTITION => call.serve(|it: &UserPartition, _| {
                self.require_administrator()?;
                self.host.set_partition(passive, it.pkey, it.present)
            }),
            Ioctl::RESCAN => call.serve(|(), _| {
                self.require_administrator().and_then(|()| self.host.rescan(passive))
            }),
            _ => Err(Status::UNSUPPORTED),
        }
    }
}
