/* As much of Storport as a virtual miniport uses, since mingw-w64's storport.h stops short of it.
   Members that the miniport leaves alone are padding. */
#pragma once
#include <ddk/wdm.h>

enum { EXECUTE_SCSI = 0x00, RESET_LOGICAL_UNIT = 0x20 };
enum { PENDING, SUCCESS, ERROR = 4, BUSY, NO_DEVICE = 8, BUS_RESET = 0x0E, QUEUE_FROZEN = 0x40 };
enum { RequestComplete, EnablePassiveInitialization = 0x1000 };
enum { ScsiQuerySupportedControlTypes, ScsiStopAdapter, ScsiRestartAdapter };

typedef struct {
    ULONG Size, AdapterInterfaceType;
    void *Initialize, *StartIo, *Interrupt, *FindAdapter, *ResetBus, *Unused1[2];
    ULONG DeviceExtensionSize, Unused2[5];
    UCHAR MapBuffers, NeedPhysicalAddresses, TaggedQueuing, AutoRequestSense, MultipleRequestPerLu;
    void *Unused3[3], *AdapterControl, *BuildIo, *FreeAdapterResources, *Unused4[5];
    ULONG FeatureSupport, Unused5[5];
} INITIALIZATION_DATA;

typedef struct {
    UCHAR Unused1[28];
    ULONG NumberOfPhysicalBreaks;
    UCHAR Unused2[50], Master, Unused3[113], VirtualDevice;
    ULONG Unused4, MaxNumberOfIO, Unused5[4];
} PORT_CONFIGURATION;

typedef struct {
    USHORT Length;
    UCHAR Function, SrbStatus, ScsiStatus, Unused1[6], SenseInfoBufferLength;
    ULONG SrbFlags, DataTransferLength, TimeOutValue;
    UCHAR *DataBuffer;
} SRB;

typedef struct { ULONG MaxControlType; BOOLEAN Supported[3]; } CONTROL_TYPE_LIST;

__declspec(dllimport) NTSTATUS StorPortInitialize(void *, void *, INITIALIZATION_DATA *, void *);
__declspec(dllimport) void StorPortNotification(ULONG Type, void *Extension, ...);
