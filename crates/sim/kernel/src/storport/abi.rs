//! Storport's types, declared apart from the drivers' bindings so that the two share no mistake.

use ribs_wdk_abi::{assert_layout, constants};

constants! {
    pub u8: SRB_FUNCTION_EXECUTE_SCSI, SRB_FUNCTION_ABORT_COMMAND, SRB_FUNCTION_RESET_LOGICAL_UNIT,
        SRB_FUNCTION_RESET_DEVICE, SRB_FUNCTION_FLUSH, SRB_FUNCTION_PNP, SRB_STATUS_PENDING,
        SRB_STATUS_SUCCESS, SRB_STATUS_BUSY, SRB_STATUS_DATA_OVERRUN, SRB_STATUS_NO_DEVICE,
        SRB_STATUS_ABORT_FAILED, SRB_STATUS_QUEUE_FROZEN, SRB_STATUS_AUTOSENSE_VALID,
        SCSISTAT_BUSY, SCSISTAT_QUEUE_FULL;
    pub u32: StorStopDevice, StorRemoveDevice, StorSurpriseRemoval, ScsiQuerySupportedControlTypes,
        ScsiStopAdapter, ScsiRestartAdapter, RequestComplete, BusChangeDetected,
        EnablePassiveInitialization, SP_RETURN_FOUND, STOR_FEATURE_VIRTUAL_MINIPORT;
}

/// Declares structures and asserts every member that has a name in the headers.
macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty $(; $gap:ident[$size:literal])?,)+ })+) => {$(
        #[derive(Clone, Copy, Default)]
        #[repr(C, align(8))]
        pub struct $name {
            $(pub $field: $type, $(pub $gap: [u8; $size],)?)+
        }
        assert_layout!($name { $($field,)+ });
    )+};
}

structures! {
    HW_INITIALIZATION_DATA {
        HwInitializationDataSize: u32,
        AdapterInterfaceType: i32,
        HwInitialize: usize,
        HwStartIo: usize,
        HwInterrupt: usize,
        HwFindAdapter: usize,
        HwResetBus: usize; dma_and_state[16],
        DeviceExtensionSize: u32,
        SpecificLuExtensionSize: u32,
        SrbExtensionSize: u32; ranges[12],
        MapBuffers: u8,
        NeedPhysicalAddresses: u8,
        TaggedQueuing: u8,
        AutoRequestSense: u8,
        MultipleRequestPerLu: u8; ids[27],
        HwAdapterControl: usize,
        HwBuildIo: usize,
        HwFreeAdapterResources: usize; service[16],
        HwInitializeTracing: usize; tracing[16],
        FeatureSupport: u32,
        SrbTypeFlags: u32,
        AddressTypeFlags: u32,
        HwUnitControl: usize,
    }

    PORT_CONFIGURATION_INFORMATION {
        Length: u32; bus[20],
        MaximumTransferLength: u32,
        NumberOfPhysicalBreaks: u32; dma[16],
        AlignmentMask: u32; ranges[20],
        NumberOfBuses: u8; initiators[8],
        ScatterGather: u8,
        Master: u8; flags[6],
        MapBuffers: u8,
        NeedPhysicalAddresses: u8,
        TaggedQueuing: u8,
        AutoRequestSense: u8,
        MultipleRequestPerLu: u8; unused[3],
        MaximumNumberOfTargets: u8,
        SrbType: u8; slot[1],
        SlotNumber: u32; second_bus[28],
        DeviceExtensionSize: u32; sizes[8],
        Dma64BitAddresses: u8; obsolete[1],
        MaximumNumberOfLogicalUnits: u8,
        WmiDataProvider: u8; interrupts[12],
        InterruptSynchronizationMode: u32; dump[32],
        VirtualDevice: u8; dump_mode[7],
        MaxNumberOfIO: u32,
        MaxIOsPerLun: u32,
        InitialLunQueueDepth: u32; features[8],
    }

    SCSI_REQUEST_BLOCK {
        Length: u16,
        Function: u8,
        SrbStatus: u8,
        ScsiStatus: u8,
        PathId: u8,
        TargetId: u8,
        Lun: u8,
        QueueTag: u8,
        QueueAction: u8,
        CdbLength: u8,
        SenseInfoBufferLength: u8,
        SrbFlags: u32,
        DataTransferLength: u32,
        TimeOutValue: u32,
        DataBuffer: *mut u8,
        SenseInfoBuffer: *mut u8,
        NextSrb: *mut SCSI_REQUEST_BLOCK,
        OriginalRequest: usize,
        SrbExtension: *mut u8; sort_key[8],
        Cdb: [u8; 16],
    }
}
