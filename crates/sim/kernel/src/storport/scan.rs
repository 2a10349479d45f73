//! Finding an adapter's logical units, by REPORT LUNS and INQUIRY.

use std::{rc::Rc, time::Duration};

use ribs_sim_base::Topic;

use super::{
    Address, Operation, Payload,
    abi::*,
    adapter::{Adapter, State},
    request::Kind,
};
use crate::Kernel;

const TIMEOUT: Duration = Duration::from_secs(10);
const INQUIRY_SIZE: usize = 36;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogicalUnit {
    pub address: Address,
    /// The vendor and the product.
    pub name: String,
}

impl Adapter {
    /// Has a thread scan the bus, after any scan that is under way.
    pub fn scan(self: &Rc<Self>, k: &Kernel) {
        if self.state.get() == State::Gone || self.scanning.replace(Some(true)).is_some() {
            return;
        }
        let this = self.clone();
        k.spawn("Storport's scan", move |k| {
            while this.scanning.replace(Some(false)) == Some(true) {
                let limits = this.configuration.get();
                let targets = 0..limits.MaximumNumberOfTargets * limits.NumberOfBuses.min(1);
                let units: Vec<_> = targets.flat_map(|target| this.units_of(k, target)).collect();
                this.adopt(k, units);
            }
            this.scanning.set(None);
        });
    }

    fn units_of(self: &Rc<Self>, k: &Kernel, target: u8) -> Vec<LogicalUnit> {
        let room = 8 + 8 * 256_usize;
        let cdb = [&[0xa0, 0, 0, 0, 0, 0][..], &(room as u32).to_be_bytes(), &[0; 2]].concat();
        let luns = match self.fetch(k, Address { target, lun: 0 }, cdb, room) {
            Some(list) => {
                let length = list.first_chunk().map_or(0, |&length| u32::from_be_bytes(length));
                let entries = list.as_chunks::<8>().0.iter().skip(1).take(length as usize / 8);
                entries.filter(|entry| entry[0] == 0).map(|entry| entry[1]).collect()
            }
            None => vec![0],
        };
        let limit = self.configuration.get().MaximumNumberOfLogicalUnits;
        let describe = |lun| {
            let (address, cdb) =
                (Address { target, lun }, vec![0x12, 0, 0, 0, INQUIRY_SIZE as u8, 0]);
            let data = self.fetch(k, address, cdb, INQUIRY_SIZE)?;
            let text = String::from_utf8_lossy(data.get(8..32).filter(|_| data[0] >> 5 == 0)?);
            Some(LogicalUnit {
                address,
                name: text.split_whitespace().collect::<Vec<_>>().join(" "),
            })
        };
        luns.into_iter().filter(|&lun| lun < limit).filter_map(describe).collect()
    }

    fn fetch(
        self: &Rc<Self>,
        k: &Kernel,
        address: Address,
        cdb: Vec<u8>,
        room: usize,
    ) -> Option<Vec<u8>> {
        let command = Operation::Command { cdb, payload: Payload::In(room), timeout: TIMEOUT };
        let reply = self.execute(k, address, Kind::Of(command));
        [SRB_STATUS_SUCCESS, SRB_STATUS_DATA_OVERRUN]
            .contains(&reply.srb_status)
            .then_some(reply.data)
    }

    fn adopt(&self, k: &Kernel, units: Vec<LogicalUnit>) {
        let old = self.units.replace(units.clone());
        for (these, those, what) in [(&old, &units, "has gone"), (&units, &old, "has come")] {
            for LogicalUnit { address: Address { target, lun }, name } in
                these.iter().filter(|it| !those.contains(it))
            {
                k.log(
                    Topic::Pnp,
                    format_args!("{}: target {target} LUN {lun} {what}: {name}", self.name),
                );
            }
        }
    }
}
