//! What only a C client can get wrong, as the Rust wrappers refuse it first.

#![expect(unsafe_code, reason = "calls the C table")]

use std::mem::MaybeUninit;

use anyhow::Result;
use ibbus::{
    Edge, GUID_IB_AL_INTERFACE, Status,
    upper::{AlInterface, Interface},
    verbs::{Access, AddressVector, Created, SrqCapacity},
};
use ribs_sim::Options;
use ribs_tests::client::{Lab, is_passive};

#[test]
fn one_software_hca_refuses_the_handles_of_another() -> Result<()> {
    let mut lab = Lab::soft(Options::default())?;
    lab.world.add_soft_hca(lab.machine)?;
    lab.run(|k| {
        let devices = k.devices();
        let children: Vec<_> = devices.with_id(r"RIBS\IPoIB").collect();
        let [ours, theirs] = [children[0], children[3]].map(|child| {
            let (path, guid) = (&child.instance_path, GUID_IB_AL_INTERFACE.to_u128());
            let mut table = MaybeUninit::<AlInterface>::uninit();
            k.query_interface(path, guid, AlInterface::VERSION, &mut table).unwrap();
            // SAFETY: the query has succeeded.
            unsafe { table.assume_init() }
        });
        // SAFETY: the tables are referenced, and every handle is a live one of its kind.
        unsafe {
            let (verbs, hca) = (*ours.verbs, ours.hca);
            let [(pd, buffer), (other_pd, other_buffer)] = [hca, theirs.hca].map(|hca| {
                let (mut pd, mut buffer) = (Created::default(), Created::default());
                (verbs.alloc_pd)(hca, &mut pd).ok().unwrap();
                (verbs.alloc_dma)(hca, 64, &mut buffer).ok().unwrap();
                (pd.handle, buffer.handle)
            });
            let register = |pd, buffer| {
                let mut region = Created::default();
                let status =
                    (verbs.register_buffer)(hca, pd, buffer, 0, 64, Access::all(), &mut region);
                status.ok().map(|()| (verbs.deregister)(hca, region.handle))
            };
            assert_eq!(register(pd, buffer), Ok(()));
            let (vector, capacity) = (
                AddressVector { port: 1, ..Default::default() },
                SrqCapacity { receives: 1, segments: 1 },
            );
            for refused in [
                register(pd, other_buffer),
                register(other_pd, buffer),
                register(other_pd, other_buffer),
                (verbs.make_address)(hca, other_pd, &vector, &mut Default::default()).ok(),
                (verbs.create_srq)(hca, other_pd, &capacity, &mut Created::default()).ok(),
            ] {
                assert_eq!(refused, Err(Status::INVALID_PARAMETER));
            }
            for (table, pd, buffer) in [(ours, pd, buffer), (theirs, other_pd, other_buffer)] {
                (verbs.free_pd)(table.hca, pd);
                (verbs.free_dma)(table.hca, buffer);
                drop(Interface::new(table, is_passive)?);
            }
        }
        Ok(())
    })?;
    lab.world.unload()
}
