//! Request blocks: how one is laid out for the miniport, and what it may have done to it.

use std::{
    cell::{Cell, RefCell},
    ptr,
    rc::Rc,
    time::Duration,
};

use ribs_wdk_abi::{constants, layout};

use super::{abi::*, require};
use crate::{ImageId, Kernel, abi::*};

constants! {
    u8: SRB_SIMPLE_TAG_REQUEST, SRB_FUNCTION_RESET_BUS;
    u32: SRB_FLAGS_DATA_IN, SRB_FLAGS_DATA_OUT, SRB_FLAGS_QUEUE_ACTION_ENABLE,
        SRB_PNP_FLAGS_ADAPTER_REQUEST;
}

const KIND: &str = "part of a SCSI request";
const BLOCK: &str = "SCSI request block";
/// What class drivers have room for.
const SENSE_SIZE: usize = 18;
/// Fills what is not the miniport's to read.
const FILLER: u8 = 0xa5;

/// A logical unit on an adapter's first bus.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address {
    pub target: u8,
    pub lun: u8,
}

/// A command's data.
#[derive(Clone, Debug)]
pub enum Payload {
    None,
    /// Room for so many bytes.
    In(usize),
    Out(Rc<[u8]>),
}

/// What a class driver may ask.
#[derive(Clone, Debug)]
pub enum Operation {
    /// When the time is up, Storport resets the unit, and failing that the target and the bus.
    Command {
        cdb: Vec<u8>,
        payload: Payload,
        timeout: Duration,
    },
    Abort(Submitted),
    ResetUnit,
    ResetTarget,
    /// As a request, where Storport itself calls `HwStorResetBus`.
    ResetBus,
}

#[derive(Clone, Debug)]
pub(super) enum Kind {
    Of(Operation),
    Flush,
    /// For the adapter, with this action.
    Pnp(u32),
}

/// How a request ended.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reply {
    /// Without the flag for sense data.
    pub srb_status: u8,
    pub scsi_status: u8,
    pub transferred: usize,
    /// What a command has read.
    pub data: Vec<u8>,
    pub sense: Vec<u8>,
}

impl Reply {
    pub fn is_success(&self) -> bool {
        self.srb_status == SRB_STATUS_SUCCESS
    }
}

/// Whether Storport sends a request that has ended so again.
pub(super) fn is_busy(srb_status: u8, scsi_status: u8) -> bool {
    srb_status == SRB_STATUS_BUSY || [SCSISTAT_BUSY, SCSISTAT_QUEUE_FULL].contains(&scsi_status)
}

/// The fate of a request.
#[derive(Clone, Debug, Default)]
pub struct Submitted(Rc<(Cell<bool>, RefCell<Option<Reply>>)>);

impl Submitted {
    pub fn is_finished(&self) -> bool {
        self.0.0.get()
    }

    /// The reply, once, after the request has been completed.
    pub fn take(&self) -> Option<Reply> {
        self.0.1.take()
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn finish(&self, reply: Reply) {
        self.0.0.set(true);
        self.0.1.replace(Some(reply));
    }
}

/// A request in the miniport's hands. All of its memory is freed when it is completed, so that a
/// later use of the block, or a mapping that is still there, stops the machine.
pub(super) struct Block {
    pub srb: *mut SCSI_REQUEST_BLOCK,
    pub mdl: *mut MDL,
    original: SCSI_REQUEST_BLOCK,
    payload: Payload,
    /// The MDL's memory, of which the data is only a part.
    memory: *mut u8,
    margins: [usize; 2],
}

impl Block {
    /// `aborted` is the block that an abort names.
    pub fn new(
        k: &Kernel,
        (address, kind): (Address, &Kind),
        aborted: *mut SCSI_REQUEST_BLOCK,
        (extension_size, alignment_mask): (u32, u32),
    ) -> Self {
        let allocate = |size: usize| match size {
            0 => ptr::null_mut(),
            _ => {
                let memory = k.allocate(KIND, size, ImageId::KERNEL);
                k.write_bytes(memory, &vec![FILLER; size]);
                memory
            }
        };
        let mut original = SCSI_REQUEST_BLOCK {
            Length: size_of::<SCSI_REQUEST_BLOCK>() as u16,
            SrbStatus: SRB_STATUS_PENDING,
            TargetId: address.target,
            Lun: address.lun,
            NextSrb: aborted,
            SrbExtension: allocate(extension_size as usize),
            Cdb: [FILLER; 16],
            ..Default::default()
        };
        let (mut data, mut memory, mut mdl, mut margins) =
            (Payload::None, ptr::null_mut(), ptr::null_mut(), [0; 2]);
        original.Function = match kind {
            Kind::Of(Operation::Command { cdb, payload, timeout }) => {
                original.Cdb[..cdb.len()].copy_from_slice(cdb);
                (original.CdbLength, original.TimeOutValue) =
                    (cdb.len() as u8, timeout.as_secs() as u32);
                (original.SenseInfoBuffer, original.SenseInfoBufferLength) =
                    (allocate(SENSE_SIZE), SENSE_SIZE as u8);
                let (length, direction) = match payload {
                    Payload::None => (0, 0),
                    Payload::In(length) => (*length, SRB_FLAGS_DATA_IN),
                    Payload::Out(bytes) => (bytes.len(), SRB_FLAGS_DATA_OUT),
                };
                original.SrbFlags = direction | SRB_FLAGS_QUEUE_ACTION_ENABLE;
                (original.QueueAction, data) = (SRB_SIMPLE_TAG_REQUEST, payload.clone());
                if length != 0 {
                    margins =
                        [k.random(0..2 * PAGE_SIZE) & !(alignment_mask as usize), k.random(1..64)];
                    let size = margins[0] + length + margins[1];
                    memory = allocate(size);
                    mdl = k.allocate_mdl(memory, size as u32, ImageId::KERNEL);
                    (original.DataBuffer, original.DataTransferLength) =
                        (memory.wrapping_add(margins[0]), length as u32);
                }
                if let Payload::Out(bytes) = payload {
                    k.write_bytes(original.DataBuffer, bytes);
                }
                SRB_FUNCTION_EXECUTE_SCSI
            }
            Kind::Of(Operation::Abort(_)) => SRB_FUNCTION_ABORT_COMMAND,
            Kind::Of(Operation::ResetUnit) => SRB_FUNCTION_RESET_LOGICAL_UNIT,
            Kind::Of(Operation::ResetTarget) => SRB_FUNCTION_RESET_DEVICE,
            Kind::Of(Operation::ResetBus) => SRB_FUNCTION_RESET_BUS,
            Kind::Flush => SRB_FUNCTION_FLUSH,
            Kind::Pnp(_) => SRB_FUNCTION_PNP,
        };
        let srb = k.allocate(BLOCK, size_of::<SCSI_REQUEST_BLOCK>(), ImageId::KERNEL);
        k.write(srb.cast(), original);
        if let &Kind::Pnp(action) = kind {
            let member = |offset| srb.wrapping_add(offset).cast::<u32>();
            k.write(member(const { layout("SCSI_PNP_REQUEST_BLOCK.PnPAction").offset }), action);
            let flags = member(const { layout("SCSI_PNP_REQUEST_BLOCK.SrbPnPFlags").offset });
            k.write(flags, SRB_PNP_FLAGS_ADAPTER_REQUEST);
        }
        Self { srb: srb.cast(), mdl, original, payload: data, memory, margins }
    }

    pub fn finish(self, k: &Kernel) -> Reply {
        let (it, original) = (k.read(self.srb), self.original);
        let srb_status = it.SrbStatus & !SRB_STATUS_AUTOSENSE_VALID;
        let (length, transferred) =
            (original.DataTransferLength as usize, it.DataTransferLength as usize);
        for (holds, fault) in [
            (srb_status != SRB_STATUS_PENDING, "without a status"),
            (srb_status & SRB_STATUS_QUEUE_FROZEN == 0, "with SRB_STATUS_QUEUE_FROZEN"),
            (
                srb_status != SRB_STATUS_SUCCESS || [0, 4].contains(&it.ScsiStatus),
                "as a success, with a bad SCSI status",
            ),
            (transferred <= length, "with more data than its buffer holds"),
            (
                !is_busy(srb_status, it.ScsiStatus) || transferred == length,
                "as busy, with another length",
            ),
            (
                it.SenseInfoBufferLength <= original.SenseInfoBufferLength,
                "with more sense data than its buffer holds",
            ),
        ] {
            require(k, holds, format_args!("a SCSI request was completed {fault}"));
        }

        let [before, after] = self.margins;
        let mut bytes = k.read_bytes(self.memory, before + length + after);
        let outside = bytes.drain(before + length..).all(|byte| byte == FILLER);
        let outside = outside && bytes.drain(..before).all(|byte| byte == FILLER);
        require(k, outside, "memory beside a SCSI request's data was changed");
        if let Payload::Out(sent) = &self.payload {
            require(k, **sent == bytes, "the data of a write was changed");
        }
        bytes.truncate(if let Payload::In(_) = self.payload { transferred } else { 0 });
        let has_sense = it.SrbStatus & SRB_STATUS_AUTOSENSE_VALID != 0;
        let sense_length = if has_sense { it.SenseInfoBufferLength.into() } else { 0 };
        let sense = k.read_bytes(original.SenseInfoBuffer, sense_length);

        if !self.mdl.is_null() {
            k.free_mdl(self.mdl);
        }
        let parts = [self.memory, original.SenseInfoBuffer, original.SrbExtension];
        parts.into_iter().filter(|part| !part.is_null()).for_each(|part| k.free(KIND, part));
        k.free(BLOCK, self.srb);
        Reply { srb_status, scsi_status: it.ScsiStatus, transferred, data: bytes, sense }
    }
}
