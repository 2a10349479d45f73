//! How an HCA driver gives a program queues that it posts to and polls by itself.
//!
//! This is between ribs' own drivers, which come in one package, and may change in any release.

use core::{ffi::c_void, ptr};

use super::{
    Callback, Cq, CqHandle, CqInfo, Created, Hca, NewCq, NewQp, NewSrq, Pd, Provider, Qp, Srq,
    objects::{Handler, Object},
    provider::{issue, issue_cq, issue_handle, take},
    table::Destroy,
};
use crate::{Handle, Passive, Result, Status, kept::Kept, status::output};

/// In a program's domain, a common buffer's first byte has this address, as its device address may
/// be a physical one.
pub const BUFFER_BASE: u64 = 1 << 32;

/// Whole pages of a common buffer that hold nothing but what one program may read and write.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Shared {
    pub memory: *mut u8,
    pub length: usize,
    /// For the library, as the table's `format` has it.
    pub layout: [u32; 16],
}

/// What a program rings.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Doorbells {
    /// The physical address of whole pages of registers.
    pub registers: u64,
    pub length: usize,
    pub records: Shared,
}

/// All at PASSIVE_LEVEL. The ordinary verbs manage and destroy what these make.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct BypassTable {
    format: u32,
    open: unsafe extern "efiapi" fn(Handle, &Callback, &mut Created<Doorbells>) -> Status,
    close: Destroy,
    alloc_pd: unsafe extern "efiapi" fn(Handle, Handle, &mut Handle) -> Status,
    create_cq:
        unsafe extern "efiapi" fn(Handle, Handle, u32, &Callback, &mut Created<CqInfo>) -> Status,
    cq_memory: Describe,
    qp_memory: Describe,
    srq_memory: Describe,
}

type Describe = unsafe extern "efiapi" fn(Handle, &mut Shared) -> Status;

/// The HCA driver's side. It trusts nothing that a program can write.
pub trait BypassProvider: Provider {
    /// Names the layouts, and changes with them. Not zero.
    const FORMAT: u32;
    /// One program's doorbells.
    type Context: Send + Sync;

    /// Before the card is reset or its registers go, `revoke` is called once, at PASSIVE_LEVEL and
    /// not after `close_context` has returned. It unmaps the doorbells, and calls no verb.
    fn open_context(&self, _: &Passive, revoke: Callback) -> Result<(Self::Context, Doorbells)>;
    /// Nothing that was made with the context is left.
    fn close_context(&self, _: &Passive, context: Self::Context);
    /// A domain that has no key for all memory, and registers buffers from [`BUFFER_BASE`]. With a
    /// context its QPs and SRQs are the program's own, and take only that context's CQs.
    fn alloc_program_pd(&self, _: &Passive, context: Option<&Self::Context>) -> Result<Self::Pd>;
    /// A CQ that the program polls and arms.
    fn create_program_cq(
        &self,
        _: &Passive,
        context: &Self::Context,
        depth: u32,
        handler: Callback,
    ) -> Result<(NewCq<Self>, CqInfo)>;
    /// The memory of a program's own CQ.
    fn cq_memory(cq: &Self::Cq) -> Result<Shared>;
    /// The memory of a program's own QP.
    fn qp_memory(qp: &Self::Qp) -> Result<Shared>;
    /// The memory of a program's own SRQ.
    fn srq_memory(srq: &Self::Srq) -> Result<Shared>;
}

/// Defines the table's functions, whose handles are live ones of their kind.
macro_rules! entry_points {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)+) => {
        impl BypassTable {
            /// For [`Provider::BYPASS`].
            pub const fn of<P: BypassProvider>() -> Self {
                $(unsafe extern "efiapi" fn $name<P: BypassProvider>($($argument: $type),*) $(-> $result)? {
                    // SAFETY: only the wrappers below call these, at PASSIVE_LEVEL.
                    unsafe { $body }
                })+
                Self { format: P::FORMAT, $($name: $name::<P>),+ }
            }
        }
    };
}

entry_points! {
    fn open(hca: Handle, revoke: &Callback, out: &mut Created<Doorbells>) -> Status {
        let (hca, passive) = (&*hca.cast::<P>(), &Passive::assume());
        issue(hca.open_context(passive, *revoke), out, |it| hca.close_context(passive, it))
    }

    fn close(hca: Handle, context: Handle) {
        P::close_context(&*hca.cast(), &Passive::assume(), take(context));
    }

    fn alloc_pd(hca: Handle, context: Handle, out: &mut Handle) -> Status {
        let (hca, passive) = (&*hca.cast::<P>(), &Passive::assume());
        let made = hca.alloc_program_pd(passive, context.cast::<P::Context>().as_ref());
        issue_handle(made, out, |pd| hca.free_pd(passive, pd))
    }

    fn create_cq(
        hca: Handle, context: Handle, depth: u32, handler: &Callback, out: &mut Created<CqInfo>
    ) -> Status {
        let (hca, passive) = (&*hca.cast::<P>(), &Passive::assume());
        issue_cq(hca.create_program_cq(passive, &*context.cast(), depth, *handler), hca, passive, out)
    }

    fn cq_memory(cq: Handle, out: &mut Shared) -> Status {
        P::cq_memory(&(*cq.cast::<NewCq<P>>()).cq).map(|it| *out = it).into()
    }

    fn qp_memory(qp: Handle, out: &mut Shared) -> Status {
        P::qp_memory(&(*qp.cast::<NewQp<P>>()).qp).map(|it| *out = it).into()
    }

    fn srq_memory(srq: Handle, out: &mut Shared) -> Status {
        P::srq_memory(&(*srq.cast::<NewSrq<P>>()).srq).map(|it| *out = it).into()
    }
}

/// ibbus's side.
pub struct Bypass {
    hca: Hca,
    table: BypassTable,
}

/// One program's doorbells. Drop it after all that was made with it.
pub struct Context(Kept<(Object, Handler)>);

impl Bypass {
    /// # Safety
    ///
    /// `table` is null, or is what the driver of `hca` registered.
    pub(crate) unsafe fn new(hca: &Hca, table: *const c_void) -> Option<Self> {
        // SAFETY: as the caller promises.
        let table = *unsafe { table.cast::<BypassTable>().as_ref() }?;
        Some(Self { hca: hca.clone(), table })
    }

    /// See [`BypassProvider::FORMAT`].
    pub fn format(&self) -> u32 {
        self.table.format
    }

    /// See [`BypassProvider::open_context`].
    pub fn open(
        &self,
        _: &Passive,
        revoke: impl Fn(&Passive) + Send + Sync + 'static,
    ) -> Result<(Context, Doorbells)> {
        // SAFETY: this callback alone is called at PASSIVE_LEVEL.
        let (handler, callback) = Handler::new(move || revoke(&unsafe { Passive::assume() }))?;
        // SAFETY: the handle is live, and the handler outlives the context.
        let made = output(|out| unsafe { (self.table.open)(self.hca.handle(), &callback, out) })?;
        let context = self.hca.keep((self.hca.own(made.handle, self.table.close), handler))?;
        Ok((Context(context), made.info))
    }

    /// See [`BypassProvider::alloc_program_pd`].
    pub fn alloc_pd(&self, _: &Passive, context: Option<&Context>) -> Result<Pd> {
        let context = context.map_or(Ok(ptr::null_mut()), |it| it.0.0.handle_on(&self.hca))?;
        // SAFETY: both handles are live.
        let pd = output(|out| unsafe { (self.table.alloc_pd)(self.hca.handle(), context, out) })?;
        self.hca.pd(pd, 0)
    }

    /// See [`BypassProvider::create_program_cq`].
    pub fn create_cq(
        &self,
        _: &Passive,
        context: &Context,
        depth: u32,
        handler: impl Fn() + Send + Sync + 'static,
    ) -> Result<Cq> {
        let (verb, context) = (self.table.create_cq, context.0.0.handle_on(&self.hca)?);
        // SAFETY: both handles are live.
        self.hca.cq(handler, |it, out| unsafe { verb(self.hca.handle(), context, depth, it, out) })
    }

    /// See [`BypassProvider::cq_memory`].
    pub fn cq_memory(&self, cq: &CqHandle) -> Result<Shared> {
        self.describe(self.table.cq_memory, cq.object())
    }

    /// See [`BypassProvider::qp_memory`].
    pub fn qp_memory(&self, qp: &Qp) -> Result<Shared> {
        self.describe(self.table.qp_memory, qp.object())
    }

    /// See [`BypassProvider::srq_memory`].
    pub fn srq_memory(&self, srq: &Srq) -> Result<Shared> {
        self.describe(self.table.srq_memory, srq.object())
    }

    fn describe(&self, verb: Describe, object: &Object) -> Result<Shared> {
        let handle = object.handle_on(&self.hca)?;
        // SAFETY: the handle is live, and callers pass the verb of its kind.
        output(|out| unsafe { verb(handle, out) })
    }
}
