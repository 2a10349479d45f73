//! Protection domains, regions, and memory that is shared with a program.

#![expect(unsafe_code, reason = "it lends memory to the HCA and to the program")]

use ibbus::{
    Passive, Result, Status,
    user::{UserMemory, UserObject, UserRegion, UserShared},
    verbs::{
        Access, REGION_PAGE_SIZE,
        bypass::{BUFFER_BASE, Shared},
    },
};
use triomphe::Arc;

use crate::{
    Charge, Host, Mappable, Resource, Session,
    objects::{Object, Plan},
    require,
    session::in_session,
};

const PAGE: u64 = REGION_PAGE_SIZE as u64;

fn check(request: &UserMemory) -> Result {
    let is_valid = (1..1 << 31).contains(&request.length) && request.access.is_valid();
    require(is_valid, Status::INVALID_PARAMETER)
}

fn plan(request: &UserMemory, memory: Charge) -> Plan {
    Plan { extra: Some(memory), parents: [request.pd, 0, 0, 0], ..Plan::of(Resource::Region) }
}

/// The pages are locked outside the session, as the program can make that take any time.
pub fn register<H: Host>(
    host: &Arc<H>,
    passive: &Passive,
    request: &UserMemory,
) -> Result<UserRegion> {
    let &UserMemory { pd, address, length, access, .. } = request;
    check(request)?;
    require(address.checked_add(length).is_some(), Status::BAD_ADDRESS)?;
    let pages = (address % PAGE + length).next_multiple_of(PAGE);
    let memory = Charge::new(host.account(), Resource::Memory, pages)?;
    // Locking for writing gives the program its own copy of a shared page now. If a later store did
    // that, the HCA would go on reading the old one.
    let lock = |write| host.lock(passive, address, length as u32, write);
    let locked = match lock(true) {
        Err(Status::BAD_ADDRESS) if !access.contains(Access::LOCAL_WRITE) => lock(false),
        locked => locked,
    }?;
    in_session(host, passive, |session| {
        session.create(passive, plan(request, memory), |session, handle| {
            let (pd, base) = (session.get(pd)?.pd()?, address & !(PAGE - 1));
            // SAFETY: the pages stay locked until the region has gone. They are the program's own,
            // and writable if the HCA may write them.
            let region = unsafe { pd.register_mdl(passive, H::mdl(&locked), base, access) }?;
            let reply = UserRegion { handle, memory: address, info: region.info() };
            Ok((Object::Region { _region: region, _locked: Some(locked) }, reply))
        })
    })
}

impl<H: Host> Session<H> {
    pub(crate) fn alloc_pd(&mut self, passive: &Passive) -> Result<UserObject> {
        self.create(passive, Plan::of(Resource::Pd), |session, handle| {
            let pd = match &session.bypass {
                Some(bypass) => bypass.alloc_pd(passive, session.context.as_ref()),
                None => session.hca.hca().alloc_pd(passive),
            };
            Ok((Object::Pd(pd?), UserObject { handle }))
        })
    }

    pub(crate) fn allocate(
        &mut self,
        passive: &Passive,
        request: &UserMemory,
    ) -> Result<UserRegion> {
        require(self.host.may_map(), Status::ACCESS_DENIED)?;
        check(request)?;
        let pages = request.length.next_multiple_of(PAGE);
        let plan = plan(request, self.charge(Resource::Memory, pages)?);
        self.create(passive, plan, |session, handle| {
            let (pd, length) = (session.get(request.pd)?.pd()?, pages as usize);
            let buffer = session.hca.hca().alloc_dma(passive, length)?;
            let region =
                pd.register(passive, &buffer, 0..request.length as usize, request.access)?;
            let mut info = region.info();
            if session.bypass.is_some() {
                info.address = BUFFER_BASE;
            }
            let pages = Mappable::Memory { start: buffer.addresses().memory, length };
            // SAFETY: the pages are new and zeroed, and the region keeps them.
            let memory = unsafe { session.host.map(passive, handle, pages) }?;
            Ok((
                Object::Region { _region: region, _locked: None },
                UserRegion { handle, memory, info },
            ))
        })
    }

    /// # Safety
    ///
    /// The memory stays until `owner` is unmapped.
    pub(crate) unsafe fn share(
        &self,
        passive: &Passive,
        owner: u64,
        Shared { memory: start, length, layout }: Shared,
    ) -> Result<UserShared> {
        // SAFETY: the HCA driver has set it aside for this program, and the caller keeps it.
        let address = unsafe { self.host.map(passive, owner, Mappable::Memory { start, length }) }?;
        Ok(UserShared { address, length: length as u64, layout })
    }
}
