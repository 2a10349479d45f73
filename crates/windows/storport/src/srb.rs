//! Requests. Completing one consumes it, so none is completed twice or touched later.

#![expect(unsafe_code, reason = "request blocks and their buffers")]

use core::{ffi::c_void, ptr};

use wdk_sys::MDL;

use crate::{Adapter, sys};

ribs_wdk_abi::constants! {
    u8: SRB_FUNCTION_EXECUTE_SCSI, SRB_FUNCTION_ABORT_COMMAND, SRB_FUNCTION_RESET_LOGICAL_UNIT,
        SRB_FUNCTION_RESET_DEVICE, SRB_FUNCTION_RESET_BUS, SRB_FUNCTION_FLUSH,
        SRB_FUNCTION_SHUTDOWN, SRB_FUNCTION_POWER, SRB_FUNCTION_PNP, SRB_HEAD_OF_QUEUE_TAG_REQUEST,
        SRB_ORDERED_QUEUE_TAG_REQUEST, SRB_STATUS_SUCCESS, SRB_STATUS_ABORTED,
        SRB_STATUS_ABORT_FAILED, SRB_STATUS_ERROR, SRB_STATUS_BUSY, SRB_STATUS_INVALID_REQUEST,
        SRB_STATUS_SELECTION_TIMEOUT, SRB_STATUS_BUS_RESET, SRB_STATUS_NO_HBA,
        SRB_STATUS_DATA_OVERRUN, SRB_STATUS_AUTOSENSE_VALID, SCSISTAT_GOOD, SCSISTAT_CONDITION_MET,
        SCSISTAT_BUSY, SCSISTAT_QUEUE_FULL;
    u32: SRB_FLAGS_DATA_IN, SRB_FLAGS_DATA_OUT, SRB_FLAGS_UNSPECIFIED_DIRECTION,
        SRB_FLAGS_DISABLE_AUTOSENSE, SRB_FLAGS_QUEUE_ACTION_ENABLE, SRB_PNP_FLAGS_ADAPTER_REQUEST,
        StorStartDevice, StorStopDevice, StorRemoveDevice, StorSurpriseRemoval, RequestComplete,
        ExtFunctionGetOriginalMdl, STOR_STATUS_SUCCESS;
}
ribs_wdk_abi::assert_layout!(MDL { MappedSystemVa, StartVa, ByteCount, ByteOffset });

/// What a request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    Execute,
    /// Of the request with this [`Srb::id`].
    Abort(usize),
    ResetUnit,
    ResetTarget,
    ResetBus,
    /// The device is being stopped or removed. The lower drivers follow once this is completed.
    StopAdapter,
    /// News that needs no action of an adapter without a cache or hardware. No miniport gets it.
    Formality,
    Unknown,
}

/// Which way a command's data goes, and how many bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    None,
    In(u32),
    Out(u32),
    /// The sender has not said which way.
    Unspecified,
}

/// A command's place in its logical unit's queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Simple,
    HeadOfQueue,
    Ordered,
}

/// How a request ended, if not by a target's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum SrbStatus {
    Success = SRB_STATUS_SUCCESS,
    Aborted = SRB_STATUS_ABORTED,
    AbortFailed = SRB_STATUS_ABORT_FAILED,
    /// Storport sends it again.
    Busy = SRB_STATUS_BUSY,
    InvalidRequest = SRB_STATUS_INVALID_REQUEST,
    SelectionTimeout = SRB_STATUS_SELECTION_TIMEOUT,
    /// The class driver may send it again.
    BusReset = SRB_STATUS_BUS_RESET,
    NoAdapter = SRB_STATUS_NO_HBA,
}

/// A request that is the miniport's to complete.
#[must_use]
pub struct Srb {
    raw: *mut sys::SCSI_REQUEST_BLOCK,
    adapter: Adapter,
    has_sense: bool,
}

// SAFETY: a request may be completed on any thread.
unsafe impl Send for Srb {}

impl Srb {
    /// # Safety
    /// Storport has given the request to this adapter.
    pub(crate) unsafe fn new(adapter: Adapter, raw: *mut sys::SCSI_REQUEST_BLOCK) -> Self {
        Self { raw, adapter, has_sense: false }
    }

    fn block(&self) -> &sys::SCSI_REQUEST_BLOCK {
        // SAFETY: the block is ours until it is completed.
        unsafe { &*self.raw }
    }

    fn block_mut(&mut self) -> &mut sys::SCSI_REQUEST_BLOCK {
        // SAFETY: as above.
        unsafe { &mut *self.raw }
    }

    /// Tells it from every other request that is outstanding.
    pub fn id(&self) -> usize {
        self.raw.addr()
    }

    pub fn function(&self) -> Function {
        match self.block().Function {
            SRB_FUNCTION_EXECUTE_SCSI => Function::Execute,
            SRB_FUNCTION_ABORT_COMMAND => Function::Abort(self.block().NextSrb.addr()),
            SRB_FUNCTION_RESET_LOGICAL_UNIT => Function::ResetUnit,
            SRB_FUNCTION_RESET_DEVICE => Function::ResetTarget,
            SRB_FUNCTION_RESET_BUS => Function::ResetBus,
            SRB_FUNCTION_FLUSH | SRB_FUNCTION_SHUTDOWN | SRB_FUNCTION_POWER => Function::Formality,
            SRB_FUNCTION_PNP => {
                // SAFETY: the function says that the block is of this kind.
                let it = unsafe { &*self.raw.cast::<sys::SCSI_PNP_REQUEST_BLOCK>() };
                let ends =
                    [StorStopDevice, StorRemoveDevice, StorSurpriseRemoval].contains(&it.PnPAction);
                if ends && it.SrbPnPFlags & SRB_PNP_FLAGS_ADAPTER_REQUEST != 0 {
                    Function::StopAdapter
                } else if ends || it.PnPAction == StorStartDevice {
                    Function::Formality
                } else {
                    Function::Unknown
                }
            }
            _ => Function::Unknown,
        }
    }

    /// `None` if the request is for another bus than the first.
    pub fn target(&self) -> Option<u8> {
        (self.block().PathId == 0).then_some(self.block().TargetId)
    }

    pub fn lun(&self) -> u8 {
        self.block().Lun
    }

    /// Padded with zeros. `None` if it is empty or too long.
    pub fn cdb(&self) -> Option<[u8; 16]> {
        let (mut cdb, length) = (self.block().Cdb, self.block().CdbLength);
        cdb.get_mut(length.into()..).filter(|_| length != 0)?.fill(0);
        Some(cdb)
    }

    pub fn order(&self) -> Order {
        match self.block().QueueAction {
            _ if self.block().SrbFlags & SRB_FLAGS_QUEUE_ACTION_ENABLE == 0 => Order::Simple,
            SRB_HEAD_OF_QUEUE_TAG_REQUEST => Order::HeadOfQueue,
            SRB_ORDERED_QUEUE_TAG_REQUEST => Order::Ordered,
            _ => Order::Simple,
        }
    }

    pub fn data(&self) -> Data {
        let block = self.block();
        match (block.SrbFlags & SRB_FLAGS_UNSPECIFIED_DIRECTION, block.DataTransferLength) {
            (0, _) | (_, 0) => Data::None,
            (SRB_FLAGS_DATA_IN, length) => Data::In(length),
            (SRB_FLAGS_DATA_OUT, length) => Data::Out(length),
            _ => Data::Unspecified,
        }
    }

    /// The locked MDL that holds all the data, and how far into it that begins. A class driver
    /// that splits a transfer gives every part the same MDL.
    pub fn buffer(&self) -> Option<(*mut c_void, u32)> {
        let mut mdl = ptr::null_mut::<MDL>();
        // SAFETY: this function takes a request and fills in its MDL, which outlives the request.
        let header = unsafe {
            let (code, Adapter(extension)) = (ExtFunctionGetOriginalMdl, self.adapter);
            let status = sys::StorPortExtendedFunction(code, extension, self.raw, &raw mut mdl);
            mdl.as_ref().filter(|_| status == STOR_STATUS_SUCCESS)?
        };
        let block = self.block();
        let room = header.ByteCount.checked_sub(block.DataTransferLength)?;
        // The address is the sender's, unless Storport has mapped the buffer after all.
        let starts =
            [header.StartVa.addr() + header.ByteOffset as usize, header.MappedSystemVa.addr()];
        let offsets = starts.map(|start| block.DataBuffer.addr().wrapping_sub(start));
        let offset = offsets.into_iter().find(|&offset| offset <= room as usize)?;
        Some((mdl.cast(), offset as u32))
    }

    /// Keeps as much as the sender has room for.
    pub fn store_sense(&mut self, sense: &[u8]) {
        let block = self.block_mut();
        let length = sense.len().min(block.SenseInfoBufferLength.into());
        let wanted = block.SrbFlags & SRB_FLAGS_DISABLE_AUTOSENSE == 0;
        if wanted && length != 0 && !block.SenseInfoBuffer.is_null() {
            // SAFETY: the buffer is non-paged, and as long as the block says.
            unsafe { block.SenseInfoBuffer.copy_from_nonoverlapping(sense.as_ptr(), length) };
            block.SenseInfoBufferLength = length as u8;
            self.has_sense = true;
        }
    }

    /// Completes a command that the target has executed. `overrun` says that it had more data.
    pub fn answer(mut self, scsi_status: u8, transferred: u32, overrun: bool) {
        let sense = if self.has_sense { SRB_STATUS_AUTOSENSE_VALID } else { 0 };
        let block = self.block_mut();
        let is_whole = !overrun && transferred == block.DataTransferLength;
        let status = match scsi_status {
            SCSISTAT_GOOD | SCSISTAT_CONDITION_MET if is_whole => SRB_STATUS_SUCCESS,
            SCSISTAT_GOOD | SCSISTAT_CONDITION_MET => SRB_STATUS_DATA_OVERRUN,
            _ => SRB_STATUS_ERROR | sense,
        };
        block.ScsiStatus = scsi_status;
        // Storport sends a request again, as it is, if the target had no room for it.
        if !matches!(scsi_status, SCSISTAT_BUSY | SCSISTAT_QUEUE_FULL) {
            block.DataTransferLength = transferred;
        }
        self.finish(status);
    }

    pub fn complete(self, status: SrbStatus) {
        self.finish(status as u8);
    }

    fn finish(mut self, status: u8) {
        self.block_mut().SrbStatus = status;
        // SAFETY: the request is ours until now.
        unsafe { sys::StorPortNotification(RequestComplete, self.adapter.0, self.raw) };
    }
}
