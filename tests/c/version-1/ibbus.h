/*
 * ibbus.h: the upper and lower edges of the ribs InfiniBand bus driver, for x64 kernel drivers, and
 * its IOCTLs, for 32-bit and 64-bit programs.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 * Generated from the ibbus crate by `cargo run -p ribs-header`; do not edit.
 *
 * Include <initguid.h> before this header in one source file. A client queries GUID_IB_AL_INTERFACE
 * from its own device stack, and an HCA driver GUID_IB_CL_INTERFACE from the top of its own. A query
 * takes one reference: InterfaceReference may be called at up to DISPATCH_LEVEL, and
 * InterfaceDereference at PASSIVE_LEVEL. A `context` argument of either table is header.Context.
 *
 * A table grows only at its end, with a new version; every other type is frozen. Integers are in
 * host order, GIDs and MADs in network order. Pointer arguments are valid for the call only, and are
 * not null unless that is stated. Those of a call that may run at DISPATCH_LEVEL point to non-paged
 * memory, whatever the IRQL of the caller. A BOOLEAN is 0 or 1.
 *
 * A program includes <windows.h> first. It opens \\.\Ribs0 (or up to Ribs63) for reading and writing,
 * overlapped, and sends IB_IOCTL_OPEN. The IOCTLs' structures have one layout, without implicit
 * padding, for every caller. Integers are little-endian. Members named `reserved` need not be
 * cleared. Only the low half of an address is read from a 32-bit caller. After a failure,
 * GetLastError gives IB_USER_ERROR_BASE plus an IB_STATUS.
 */

#pragma once

#ifndef _WINDOWS_
#include <wdm.h>
#endif

#pragma pack(push, 8)

// Identifies IB_CL_INTERFACE.
DEFINE_GUID(GUID_IB_CL_INTERFACE,
    0xe8a84103, 0x2137, 0x419f, 0x8b, 0xfc, 0xf6, 0xe6, 0x30, 0x8a, 0x04, 0x0d);

// The historic spelling of GUID_IB_CL_INTERFACE.
#define GUID_IB_CI_INTERFACE GUID_IB_CL_INTERFACE

// Identifies IB_IO_INTERFACE.
DEFINE_GUID(GUID_IB_IO_INTERFACE,
    0x6f0c5b9d, 0x3a41, 0x4e87, 0xb2, 0xd6, 0x19, 0xc8, 0x4e, 0x7a, 0x05, 0xf3);

// Identifies IB_AL_INTERFACE.
DEFINE_GUID(GUID_IB_AL_INTERFACE,
    0x3e790822, 0xee5f, 0x49a1, 0x87, 0x81, 0x72, 0x20, 0x3a, 0x9e, 0x97, 0x53);

// The service ID of an IP port is this, plus the protocol times 65,536, plus the port.
#define IB_IP_SERVICE_BASE 16777216

// The longest MAD that RMPP sends or receives, in bytes with its headers.
#define IB_MAX_MAD_SIZE 1048576

// The version of the IOCTLs that is declared here.
#define IB_USER_VERSION 1

// A failed IOCTL has this code plus a status.
#define IB_USER_ERROR_BASE 3786407936

// How many control devices there can be.
#define IB_USER_MAX_ADAPTERS 64

// The size of the pages that regions are made of.
#define IB_REGION_PAGE_SIZE 4096

// Every datagram receive begins with room for a GRH, whether the packet had one or not.
#define IB_GRH_SIZE 40

// The outcome of a call across either edge, or of an IOCTL.
typedef UINT32 IB_STATUS;
// success
#define IB_STATUS_SUCCESS 0
// a callback will follow
#define IB_STATUS_PENDING 1
// a parameter is not valid
#define IB_STATUS_INVALID_PARAMETER 2
// the object's state does not allow this
#define IB_STATUS_INVALID_STATE 3
// the HCA does not support this
#define IB_STATUS_UNSUPPORTED 4
// the table's version is unknown
#define IB_STATUS_UNKNOWN_VERSION 5
// out of memory
#define IB_STATUS_NO_MEMORY 6
// a limit of the HCA or the bus driver is reached
#define IB_STATUS_LIMIT_REACHED 7
// the resource is in use
#define IB_STATUS_BUSY 8
// the work queue is full
#define IB_STATUS_QUEUE_FULL 9
// there is no such record
#define IB_STATUS_NOT_FOUND 10
// the peer or the subnet administrator rejected the request
#define IB_STATUS_REJECTED 11
// no answer came in time
#define IB_STATUS_TIMEOUT 12
// the request was cancelled
#define IB_STATUS_CANCELLED 13
// the port is not active
#define IB_STATUS_PORT_NOT_ACTIVE 14
// the HCA reported an error
#define IB_STATUS_DEVICE_ERROR 15
// the HCA was reset, powered down or removed
#define IB_STATUS_LOST 16
// the system would give the HCA a copy of the memory, not the memory itself
#define IB_STATUS_WOULD_BOUNCE 17
// the connection's peer has restarted, or its port's address has changed
#define IB_STATUS_STALE 18
// the transfer was broken off
#define IB_STATUS_ABORTED 19
// only an administrator may do this
#define IB_STATUS_ACCESS_DENIED 20
// the program's quota of objects or memory is used up
#define IB_STATUS_QUOTA_EXCEEDED 21
// the handle names no object of that kind in this open
#define IB_STATUS_INVALID_HANDLE 22
// the memory is not the program's, or is read-only
#define IB_STATUS_BAD_ADDRESS 23
// the input or the room for the output is too short
#define IB_STATUS_SHORT_BUFFER 24

// An object or context that only its issuer looks into.
typedef void *IB_HANDLE;

// What an HCA may lack. Creating an object that needs it then fails with
// IB_STATUS_UNSUPPORTED, and a request that does is not valid.
typedef UINT32 IB_CAPABILITIES;
// Shared receive queues.
#define IB_CAPABILITIES_SRQ 1
// Compare-and-swap and fetch-and-add.
#define IB_CAPABILITIES_ATOMICS 2
// Fast memory regions.
#define IB_CAPABILITIES_FMR 4

// An HCA's identity and limits, which come from its firmware. The counts leave out what the
// firmware and the driver keep for themselves.
typedef struct {
    // The node GUID.
    UINT64 node_guid;
    // Major, minor and sub-minor version.
    UINT16 firmware[3];
    // Ports are numbered from 1.
    UINT16 ports;
    // Protection domains.
    UINT32 max_pds;
    // Memory regions.
    UINT32 max_regions;
    // Completion queues.
    UINT32 max_cqs;
    // Entries in a CQ.
    UINT32 max_cq_depth;
    // Queue pairs.
    UINT32 max_qps;
    // Requests in a work queue.
    UINT32 max_qp_depth;
    // Segments in a IB_DATAGRAM.
    UINT32 max_datagram_segments;
    // Segments in a IB_RECEIVE.
    UINT32 max_receive_segments;
    // Multicast groups with a QP attached.
    UINT32 max_groups;
    // QPs attached to one group.
    UINT32 max_qps_per_group;
    // What it has of the optional features.
    IB_CAPABILITIES capabilities;
    // Segments in a IB_SEND_REQUEST.
    UINT32 max_send_segments;
    // Bytes of inline data in a IB_SEND_REQUEST.
    UINT32 max_inline_bytes;
    // Shared receive queues.
    UINT32 max_srqs;
    // Receives in an SRQ.
    UINT32 max_srq_depth;
    // Segments in a receive of an SRQ.
    UINT32 max_srq_segments;
    // Pages in a fast memory region.
    UINT32 max_fmr_pages;
    // For IB_QP_CONNECTION.requester_depth.
    UINT8 max_requester_depth;
    // For IB_QP_CONNECTION.responder_depth.
    UINT8 max_responder_depth;
    // It acknowledges a packet within 4.096 microseconds times two to this power.
    UINT8 ack_delay;
    // The board's parameter set ID, in ASCII and followed by zeros; all zeros if it has none.
    UINT8 psid[16];
    // Zero, until a later version gives it a meaning.
    UINT8 reserved[25];
} IB_HCA_ATTRIBUTES;

// Where a DMA buffer is.
typedef struct {
    // For the processor. Page-aligned, cached and non-paged.
    UINT8 *memory;
    // For the HCA, contiguous over the buffer.
    UINT64 device;
} IB_DMA_ADDRESSES;

// A new object.
typedef struct {
    // Names it in later verbs.
    IB_HANDLE handle;
    // What its creator needs to know of it.
    IB_DMA_ADDRESSES info;
} IB_CREATED_DMA_ADDRESSES;

// Destroys an object that no other object refers to. It cannot fail: when it returns the HCA no
// longer touches the object's memory, even if that took stopping the HCA. PASSIVE_LEVEL.
typedef void (*IB_DESTROY)(IB_HANDLE hca, IB_HANDLE object);

// A function that the HCA driver calls at DISPATCH_LEVEL: never from within a verb, never on two
// processors at once, and not after the verb that destroys its object has returned.
typedef struct {
    // IRQL: DISPATCH_LEVEL
    void (*function)(IB_HANDLE context);
    IB_HANDLE context;
} IB_CALLBACK;

// Which way the data of a mapping moves.
typedef UINT32 IB_DIRECTION;
// The HCA reads the memory.
#define IB_DIRECTION_TO_DEVICE 1
// The HCA writes the memory.
#define IB_DIRECTION_FROM_DEVICE 2

// A piece of a message in memory.
typedef struct {
    // A device address, from a DMA buffer or a mapping; or an address in the key's region.
    UINT64 address;
    // In bytes. Not zero, and under 2 GiB.
    UINT32 length;
    // The local key of the QP's protection domain, or of a region in it.
    UINT32 key;
} IB_SEGMENT;

// A new object.
typedef struct {
    // Names it in later verbs.
    IB_HANDLE handle;
    // What its creator needs to know of it.
    UINT32 info;
} IB_CREATED_U32;

// What a memory region allows beyond local reads.
typedef UINT32 IB_ACCESS;
// Receives may write it.
#define IB_ACCESS_LOCAL_WRITE 1
// Peers may read it.
#define IB_ACCESS_REMOTE_READ 2
// Peers may write it. Needs `LOCAL_WRITE`.
#define IB_ACCESS_REMOTE_WRITE 4
// Peers may use atomics on it. Needs `LOCAL_WRITE`.
#define IB_ACCESS_REMOTE_ATOMIC 8

// A memory region's keys.
typedef struct {
    // For IB_SEGMENT.key.
    UINT32 local;
    // For peers.
    UINT32 remote;
} IB_KEYS;

// A new object.
typedef struct {
    // Names it in later verbs.
    IB_HANDLE handle;
    // What its creator needs to know of it.
    IB_KEYS info;
} IB_CREATED_KEYS;

// A new CQ's number and size.
typedef struct {
    // As IB_EVENT_KIND_CQ_ERROR names it.
    UINT32 number;
    // At least what was asked for.
    UINT32 depth;
} IB_CQ_INFO;

// A new object.
typedef struct {
    // Names it in later verbs.
    IB_HANDLE handle;
    // What its creator needs to know of it.
    IB_CQ_INFO info;
} IB_CREATED_CQ_INFO;

// How a request ended (IBA 11.6.2).
typedef UINT8 IB_COMPLETION_STATUS;
// It was done.
#define IB_COMPLETION_STATUS_SUCCESS 0
// The message does not fit the receive, or the port.
#define IB_COMPLETION_STATUS_LOCAL_LENGTH 1
// The HCA found the request inconsistent.
#define IB_COMPLETION_STATUS_LOCAL_QP_OPERATION 2
// A segment lies outside its key's region or domain.
#define IB_COMPLETION_STATUS_LOCAL_PROTECTION 4
// The queue was in error before the request's turn.
#define IB_COMPLETION_STATUS_FLUSHED 5
// A memory window could not be bound.
#define IB_COMPLETION_STATUS_WINDOW_BIND 6
// The peer's response was not one that the request can have.
#define IB_COMPLETION_STATUS_BAD_RESPONSE 16
// The peer's RDMA write with immediate data had no right to our memory.
#define IB_COMPLETION_STATUS_LOCAL_ACCESS 17
// The peer found the request not valid: too long for its receive, misaligned, or of a kind
// that its QP does not allow.
#define IB_COMPLETION_STATUS_REMOTE_INVALID_REQUEST 18
// The remote key is not valid, or does not allow this.
#define IB_COMPLETION_STATUS_REMOTE_ACCESS 19
// The peer failed for a reason of its own.
#define IB_COMPLETION_STATUS_REMOTE_OPERATION 20
// The peer did not answer within the retries.
#define IB_COMPLETION_STATUS_RETRY_EXCEEDED 21
// The peer posted no receive within the retries.
#define IB_COMPLETION_STATUS_RNR_RETRY_EXCEEDED 22
// Any other error.
#define IB_COMPLETION_STATUS_GENERAL 255

// A kind of request.
typedef UINT8 IB_OPERATION;
// A send.
#define IB_OPERATION_SEND 0
// A write to the peer's memory.
#define IB_OPERATION_RDMA_WRITE 1
// A read of the peer's memory.
#define IB_OPERATION_RDMA_READ 2
// An atomic replacement of a number in the peer's memory, if it has a given value.
#define IB_OPERATION_COMPARE_SWAP 3
// An atomic addition to a number in the peer's memory.
#define IB_OPERATION_FETCH_ADD 4
// A receive.
#define IB_OPERATION_RECEIVE 128
// A receive that an RDMA write with immediate data used up, leaving its segments alone.
#define IB_OPERATION_RECEIVE_RDMA_WRITE 129

// What a received message carried.
typedef UINT8 IB_COMPLETION_FLAGS;
// The first IB_GRH_SIZE bytes hold a GRH.
#define IB_COMPLETION_FLAGS_GRH 1
// IB_COMPLETION.immediate is valid.
#define IB_COMPLETION_FLAGS_IMMEDIATE 2

// A finished request. The members from `flags` on hold for successful receives only, and on a
// connected QP only `flags`, `length` and `immediate` do.
typedef struct {
    // The request's.
    UINT64 id;
    // The local QP.
    UINT32 qpn;
    // How it ended.
    IB_COMPLETION_STATUS status;
    // For a failed request, only whether it is IB_OPERATION_RECEIVE holds.
    IB_OPERATION operation;
    // What the message carried.
    IB_COMPLETION_FLAGS flags;
    // The service level.
    UINT8 sl;
    // Bytes written, a datagram's room for the GRH included.
    UINT32 length;
    // Valid with IB_COMPLETION_FLAGS_IMMEDIATE.
    UINT32 immediate;
    // The sender's QP.
    UINT32 source_qpn;
    // The sender's LID.
    UINT16 slid;
    // The entry that matched the packet's P_Key; QP1 only.
    UINT16 pkey_index;
    // The low bits of the destination LID.
    UINT8 path_bits;
    // Not written.
    UINT8 reserved[7];
} IB_COMPLETION;

// Which completion an armed CQ calls its handler for.
typedef UINT32 IB_ARM;
// The next one.
#define IB_ARM_NEXT 1
// The next solicited receive or error.
#define IB_ARM_SOLICITED 2

// A QP's transport service.
typedef UINT16 IB_QP_KIND;
// Unreliable datagram.
#define IB_QP_KIND_UD 1
// The port's QP0, which ibbus owns.
#define IB_QP_KIND_SMI 2
// The port's QP1, which ibbus owns.
#define IB_QP_KIND_GSI 3
// Reliable connection.
#define IB_QP_KIND_RC 4
// Unreliable connection, which has neither RDMA reads nor atomics.
#define IB_QP_KIND_UC 5

// The size of a QP's queues.
typedef struct {
    // Outstanding sends.
    UINT32 sends;
    // Outstanding receives. With an SRQ, this and `receive_segments` are ignored and come back as 0.
    UINT32 receives;
    // Segments in a send.
    UINT32 send_segments;
    // Segments in a receive.
    UINT32 receive_segments;
    // Bytes of inline data in a send. Zero unless the QP is connected.
    UINT32 inline_bytes;
} IB_QP_CAPACITY;

// What QP to create.
typedef struct {
    // The transport service.
    IB_QP_KIND kind;
    // The port that it sends and receives on.
    UINT16 port;
    // The least that will do.
    IB_QP_CAPACITY capacity;
} IB_QP_REQUEST;

// A new QP's number and size.
typedef struct {
    // The QPN, as peers address it.
    UINT32 number;
    // At least what was asked for.
    IB_QP_CAPACITY capacity;
} IB_QP_INFO;

// A new object.
typedef struct {
    // Names it in later verbs.
    IB_HANDLE handle;
    // What its creator needs to know of it.
    IB_QP_INFO info;
} IB_CREATED_QP_INFO;

// A QP's state (IBA 10.3.1).
typedef UINT16 IB_QP_STATE;
// Nothing can be posted. Only creating or resetting a QP leads here.
#define IB_QP_STATE_RESET 0
// Receives can be posted. From Reset.
#define IB_QP_STATE_INIT 1
// Receives complete, and a peer's requests are served. From Init.
#define IB_QP_STATE_READY_TO_RECEIVE 2
// Sends can be posted. From Ready to Receive, from itself, or from Send Queue Error.
#define IB_QP_STATE_READY_TO_SEND 3
// Every request completes as flushed, and new receives may be refused. From any state but
// Reset. Any failed request takes an RC QP here; receives that are posted after that may
// stay until the QP is told to come here too.
#define IB_QP_STATE_ERROR 4
// Sends complete as flushed, and receives go on. Only a failed send of a QP that is not RC
// leads here.
#define IB_QP_STATE_SEND_QUEUE_ERROR 5

// A state transition that needs no IB_QP_CONNECTION.
typedef struct {
    // The new state.
    IB_QP_STATE state;
    // Read for IB_QP_STATE_INIT.
    UINT16 pkey_index;
    // Read for IB_QP_STATE_INIT and IB_QP_STATE_READY_TO_SEND, unless the QP is connected.
    UINT32 qkey;
} IB_QP_CHANGE;

// A global identifier, in network order.
typedef UINT8 IB_GID[16];

// Where packets go and how they get there (IBA 11.2.2.1).
typedef struct {
    // The local port.
    UINT16 port;
    // The destination's LID.
    UINT16 dlid;
    // The most that the path carries, in Mb/s of signalling (10,000 for 4x SDR); zero for no limit.
    UINT32 rate;
    // The service level.
    UINT8 sl;
    // The low bits of the source LID.
    UINT8 path_bits;
    // Whether packets have a GRH, as multicast needs.
    BOOLEAN global;
    // For the GRH.
    UINT8 hop_limit;
    // For the GRH.
    UINT8 traffic_class;
    // For the GRH.
    UINT8 sgid_index;
    // The P_Key itself. Read by QP1 alone, as other QPs have a P_Key of their own.
    UINT16 pkey;
    // For the GRH.
    UINT32 flow_label;
    // For the GRH.
    IB_GID dgid;
    // The GID at `sgid_index`. Read by QP1 alone, whose headers an HCA driver may have to build.
    IB_GID sgid;
} IB_ADDRESS_VECTOR;

// An IB_ADDRESS_VECTOR in the HCA's own form. It is a plain value: copy it, and never destroy it.
typedef struct {
    // Only the HCA driver reads this.
    UINT64 opaque[8];
} IB_ADDRESS_HANDLE;

// How much of a batch was posted.
typedef struct {
    // Requests accepted, from the first on.
    UINT32 count;
    // IB_STATUS_SUCCESS if that is all of them; otherwise why the next was refused.
    IB_STATUS status;
} IB_POSTED;

// A borrowed list of segments: a pointer, which may be null if there are none, and a count.
typedef struct {
    const IB_SEGMENT *first;
    SIZE_T count;
} IB_SEGMENTS;

// Options of a send.
typedef UINT32 IB_SEND_FLAGS;
// Complete the request even if it succeeds. A request holds its place in the queue until
// it, or a later one, has been polled.
#define IB_SEND_FLAGS_SIGNALED 8
// Ask for the receiver's solicited event.
#define IB_SEND_FLAGS_SOLICITED 2
// Send the immediate data.
#define IB_SEND_FLAGS_IMMEDIATE 1
// Start only when all earlier reads and atomics have finished. Connected QPs only.
#define IB_SEND_FLAGS_FENCE 64
// The payload is IB_SEND_REQUEST.inline_data, which is copied before posting returns.
// Sends and RDMA writes of connected QPs only.
#define IB_SEND_FLAGS_INLINE 256

// A send on a UD or special QP.
typedef struct {
    // Comes back in the completion.
    UINT64 id;
    // The payload.
    IB_SEGMENTS segments;
    // The destination port.
    const IB_ADDRESS_HANDLE *address;
    // The destination QP; 0xFFFFFF for multicast.
    UINT32 qpn;
    // The destination's Q_Key. If the top bit is set, the QP's own is sent.
    UINT32 qkey;
    // Options.
    IB_SEND_FLAGS flags;
    // Read with IB_SEND_FLAGS_IMMEDIATE.
    UINT32 immediate;
} IB_DATAGRAM;

// A receive.
typedef struct {
    // Comes back in the completion.
    UINT64 id;
    // Where the message goes.
    IB_SEGMENTS segments;
} IB_RECEIVE;

// What a connected QP has agreed with its peer (IBA 11.2.4.2). The members down to
// `min_rnr_timer` take effect at Ready to Receive, and the others at Ready to Send. A UC QP has no
// use for depths, timers and retries.
typedef struct {
    // The way to the peer, from the QP's own port.
    IB_ADDRESS_VECTOR path;
    // The peer's QP.
    UINT32 remote_qpn;
    // Of the peer's first packet; 24 bits.
    UINT32 receive_psn;
    // What the peer may do, where a region allows it too. `LOCAL_WRITE` is ignored.
    IB_ACCESS access;
    // The path's MTU in bytes: a power of two from 256 to what the port carries.
    UINT16 mtu;
    // How many of the peer's reads and atomics may be outstanding. Zero refuses them.
    UINT8 responder_depth;
    // How long a peer that finds no receive waits, as IBA 9.7.5.2.8 encodes it: from 1 for 10 microseconds
    // to 31 for 492 ms, and 0 for 655 ms.
    UINT8 min_rnr_timer;
    // Of our first packet; 24 bits.
    UINT32 send_psn;
    // How many of our reads and atomics may be outstanding: at most the peer's `responder_depth`.
    UINT8 requester_depth;
    // A packet is sent again after 4.096 microseconds times two to this power, up to 31; 0 for never.
    UINT8 ack_timeout;
    // How often it is sent again, up to 7.
    UINT8 retry_count;
    // How often a send that found no receive is tried again, up to 6; 7 for no limit.
    UINT8 rnr_retry;
    // Zero.
    UINT32 reserved;
} IB_QP_CONNECTION;

// A place in a peer's memory.
typedef struct {
    // In the peer's region.
    UINT64 address;
    // That region's remote key.
    UINT32 key;
} IB_REMOTE;

// Borrowed bytes in non-paged memory: a pointer, which may be null if there are none, and a count.
typedef struct {
    const UINT8 *first;
    SIZE_T count;
} IB_BYTES;

// A request on the send queue of a connected QP.
typedef struct {
    // Comes back in the completion.
    UINT64 id;
    // The payload, or where a read's data goes. An atomic has one segment of 8 bytes, which gets
    // the old value in host order.
    IB_SEGMENTS segments;
    // Any but the receives.
    IB_OPERATION operation;
    // Options. `IMMEDIATE` and `INLINE` go with sends and RDMA writes only.
    IB_SEND_FLAGS flags;
    // Read with IB_SEND_FLAGS_IMMEDIATE. An RDMA write then uses up one of the peer's receives.
    UINT32 immediate;
    // Read for all but sends. An atomic's address is a multiple of 8, and the number there is in
    // the peer's host order.
    IB_REMOTE remote;
    // What an atomic stores or adds.
    UINT64 operand;
    // What IB_OPERATION_COMPARE_SWAP must find.
    UINT64 compare;
    // Read with IB_SEND_FLAGS_INLINE, in place of `segments`.
    IB_BYTES inline_data;
} IB_SEND_REQUEST;

// The size of a shared receive queue.
typedef struct {
    // Outstanding receives. Not zero.
    UINT32 receives;
    // Segments in a receive.
    UINT32 segments;
} IB_SRQ_CAPACITY;

// A new SRQ's number and size.
typedef struct {
    // As its events name it.
    UINT32 number;
    // At least what was asked for.
    IB_SRQ_CAPACITY capacity;
} IB_SRQ_INFO;

// A new object.
typedef struct {
    // Names it in later verbs.
    IB_HANDLE handle;
    // What its creator needs to know of it.
    IB_SRQ_INFO info;
} IB_CREATED_SRQ_INFO;

// How work requests, ours and a peer's, name a region's memory.
typedef struct {
    // Of its first byte, under either key.
    UINT64 address;
    // In bytes.
    UINT64 length;
    // Its keys.
    IB_KEYS keys;
} IB_REGION_INFO;

// A new object.
typedef struct {
    // Names it in later verbs.
    IB_HANDLE handle;
    // What its creator needs to know of it.
    IB_REGION_INFO info;
} IB_CREATED_REGION_INFO;

// An HCA driver's verbs.
//
// Those marked *data path* run at up to DISPATCH_LEVEL, and neither block nor allocate. The caller
// serialises them for each send queue, receive queue, SRQ, CQ, mapping and FMR; different ones may be used
// at once, and also while other verbs run. All other verbs need PASSIVE_LEVEL unless they say
// otherwise, and may run at once.
typedef struct {
    // Of the table, in bytes.
    UINT16 size;
    // Of the table. Check it before using a verb that a later version added.
    UINT16 version;
    // At most DISPATCH_LEVEL.
    // IRQL: <= DISPATCH_LEVEL
    void (*query_hca)(IB_HANDLE hca, IB_HCA_ATTRIBUTES *attributes);
    // Allocates a zeroed common buffer.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*alloc_dma)(IB_HANDLE hca, SIZE_T length, IB_CREATED_DMA_ADDRESSES *buffer);
    // Frees a common buffer that no outstanding request refers to.
    // IRQL: PASSIVE_LEVEL
    IB_DESTROY free_dma;
    // Sets aside what it takes to map, one after another, buffers of up to `max_length` bytes in
    // up to `max_segments` pieces. `ready` is called when a pending `map` has finished. If it is
    // null, `map` is never pending, and gives IB_STATUS_NO_MEMORY where it would have to wait.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*create_mapping)(IB_HANDLE hca, UINT32 max_length, UINT32 max_segments, const IB_CALLBACK *ready, IB_HANDLE *mapping);
    // Destroys a mapping that is neither pending nor mapped.
    // IRQL: PASSIVE_LEVEL
    IB_DESTROY destroy_mapping;
    // Maps `length` bytes of a chain of locked MDLs, from `offset` into the first. The data may be
    // bounced. IB_STATUS_PENDING means that `ready` will be called, perhaps on another processor
    // before this returns; the map then has succeeded. *Data path*, DISPATCH_LEVEL only.
    // IRQL: DISPATCH_LEVEL
    IB_STATUS (*map)(IB_HANDLE mapping, void *mdl, UINT32 offset, UINT32 length, IB_DIRECTION direction);
    // Writes up to `room` of the mapped pieces, each with `key`, and returns how many there are
    // in all. *Data path*.
    // IRQL: <= DISPATCH_LEVEL
    SIZE_T (*mapped_segments)(IB_HANDLE mapping, UINT32 key, IB_SEGMENT *segments, SIZE_T room);
    // Releases what is mapped. Only then does the memory hold what the HCA wrote. *Data path*,
    // DISPATCH_LEVEL only.
    // IRQL: DISPATCH_LEVEL
    void (*unmap)(IB_HANDLE mapping);
    // Creates a protection domain. Its `info` is a local key, useless to peers, for every device
    // address.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*alloc_pd)(IB_HANDLE hca, IB_CREATED_U32 *pd);
    // Destroys a protection domain.
    // IRQL: PASSIVE_LEVEL
    IB_DESTROY free_pd;
    // Registers part of a common buffer, under its device addresses.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*register_buffer)(IB_HANDLE hca, IB_HANDLE pd, IB_HANDLE buffer, SIZE_T offset, SIZE_T length, IB_ACCESS access, IB_CREATED_KEYS *region);
    // Destroys a memory region.
    // IRQL: PASSIVE_LEVEL
    IB_DESTROY deregister;
    // Creates a CQ, not armed, with room for at least `depth` completions.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*create_cq)(IB_HANDLE hca, UINT32 depth, const IB_CALLBACK *handler, IB_CREATED_CQ_INFO *cq);
    // Destroys a CQ.
    // IRQL: PASSIVE_LEVEL
    IB_DESTROY destroy_cq;
    // Takes up to `room` completions and returns how many. *Data path*.
    // IRQL: <= DISPATCH_LEVEL
    SIZE_T (*poll_cq)(IB_HANDLE cq, IB_COMPLETION *completions, SIZE_T room);
    // Asks for one call of the CQ's handler. Poll again afterwards, as a completion that is
    // already there may not cause it. *Data path*.
    // IRQL: <= DISPATCH_LEVEL
    void (*arm_cq)(IB_HANDLE cq, IB_ARM arm);
    // Creates a QP in the Reset state. The two CQs may be the same. `srq` is null, or an SRQ from
    // which a connected QP takes its receives.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*create_qp)(IB_HANDLE hca, IB_HANDLE pd, IB_HANDLE send_cq, IB_HANDLE receive_cq, IB_HANDLE srq, const IB_QP_REQUEST *request, IB_CREATED_QP_INFO *qp);
    // Destroys a QP in any state, detaching it from its groups. Its CQs may be polled meanwhile,
    // and yield none of its completions afterwards. To get back all the receives that it took from
    // an SRQ, first take it to Error, await its `LAST_WQE_REACHED` event and poll.
    // IRQL: PASSIVE_LEVEL
    IB_DESTROY destroy_qp;
    // Changes a QP's state, in any step that is not for `connect_qp` or `reset_qp`. A port's link
    // comes up when its QP0 is ready to receive.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*modify_qp)(IB_HANDLE hca, IB_HANDLE qp, const IB_QP_CHANGE *change);
    // Has a UD QP receive a multicast group's packets. Joining the group is a separate matter.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*attach_multicast)(IB_HANDLE hca, IB_HANDLE qp, const IB_GID *mgid, UINT16 mlid);
    // Undoes `attach_multicast`.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*detach_multicast)(IB_HANDLE hca, IB_HANDLE qp, const IB_GID *mgid, UINT16 mlid);
    // Converts an address vector for QPs of `pd`. At most DISPATCH_LEVEL.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*make_address)(IB_HANDLE hca, IB_HANDLE pd, const IB_ADDRESS_VECTOR *vector, IB_ADDRESS_HANDLE *address);
    // Posts a batch of sends on a UD or special QP, with one doorbell. *Data path*.
    // IRQL: <= DISPATCH_LEVEL
    IB_POSTED (*post_datagrams)(IB_HANDLE qp, const IB_DATAGRAM *sends, SIZE_T count);
    // Posts a batch of receives on a QP that has no SRQ. *Data path*.
    // IRQL: <= DISPATCH_LEVEL
    IB_POSTED (*post_receives)(IB_HANDLE qp, const IB_RECEIVE *receives, SIZE_T count);
    // Takes a connected QP from Init to Ready to Receive, or from there to Ready to Send.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*connect_qp)(IB_HANDLE hca, IB_HANDLE qp, IB_QP_STATE state, const IB_QP_CONNECTION *connection);
    // Takes a QP from any state to Reset. Its requests and completions vanish as in `destroy_qp`,
    // but it stays attached to its groups. Nothing may be posted on it meanwhile.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*reset_qp)(IB_HANDLE hca, IB_HANDLE qp);
    // Gets a QP's state, which a failure may have changed.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*query_qp)(IB_HANDLE hca, IB_HANDLE qp, IB_QP_STATE *state);
    // Posts a batch of requests on a connected QP, with one doorbell. *Data path*.
    // IRQL: <= DISPATCH_LEVEL
    IB_POSTED (*post_sends)(IB_HANDLE qp, const IB_SEND_REQUEST *sends, SIZE_T count);
    // Creates a shared receive queue, not armed.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*create_srq)(IB_HANDLE hca, IB_HANDLE pd, const IB_SRQ_CAPACITY *capacity, IB_CREATED_SRQ_INFO *srq);
    // Destroys an SRQ. Its receives vanish.
    // IRQL: PASSIVE_LEVEL
    IB_DESTROY destroy_srq;
    // Asks for one `SRQ_LIMIT_REACHED` event, when a message leaves the SRQ fewer than `limit`
    // receives. The limit is at most its capacity; zero disarms it.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*arm_srq)(IB_HANDLE hca, IB_HANDLE srq, UINT32 limit);
    // Posts a batch of receives on an SRQ. Each completes on the QP that takes it. *Data path*.
    // IRQL: <= DISPATCH_LEVEL
    IB_POSTED (*post_shared_receives)(IB_HANDLE srq, const IB_RECEIVE *receives, SIZE_T count);
    // Registers the memory of one locked MDL, which stays locked until `deregister`. Its first
    // page gets the address `base`, a multiple of the page size. Fails with
    // IB_STATUS_WOULD_BOUNCE where DMA is double-buffered, as under Driver Verifier's DMA checks;
    // common buffers and FMRs work there.
    //
    // Windows maps memory for one direction. So with `LOCAL_WRITE` the HCA only writes the region,
    // which must not be a payload, and `REMOTE_READ` or `REMOTE_ATOMIC` then fail with
    // IB_STATUS_UNSUPPORTED. Register the MDL once for each direction, or use a common buffer.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*register_mdl)(IB_HANDLE hca, IB_HANDLE pd, void *mdl, UINT64 base, IB_ACCESS access, IB_CREATED_REGION_INFO *region);
    // Creates a fast memory region, which lends one I/O's memory at a time, of up to `max_pages`
    // pages. `revoked` is called when a pending `revoke_fmr` has finished, and may use the FMR.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*create_fmr)(IB_HANDLE hca, IB_HANDLE pd, UINT32 max_pages, IB_ACCESS access, const IB_CALLBACK *revoked, IB_HANDLE *fmr);
    // Destroys an FMR in any state, and with it its keys.
    // IRQL: PASSIVE_LEVEL
    IB_DESTROY destroy_fmr;
    // Gives new keys to the concatenation of `segments`, such as a mapping's, whose own keys are
    // ignored. Each must end on a page boundary where the next starts on one, or else be
    // contiguous with it. Fails with IB_STATUS_BUSY until the last keys have been revoked, and
    // with IB_STATUS_LIMIT_REACHED for too many pages. *Data path*.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*map_fmr)(IB_HANDLE fmr, const IB_SEGMENT *segments, SIZE_T count, IB_REGION_INFO *region);
    // Revokes an FMR's keys. IB_STATUS_SUCCESS means that none is live. IB_STATUS_PENDING means
    // that they may work until `revoked` is called, perhaps on another processor before this
    // returns, and even if the HCA is lost. Only then may the memory be unmapped. Revocations
    // that are pending together share the cost. *Data path*.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*revoke_fmr)(IB_HANDLE fmr);
} IB_VERBS;
// The version that this header declares.
#define IB_VERBS_VERSION 1

// A management datagram, in network order.
typedef UINT8 IB_MAD[256];

// What an HCA driver offers ibbus.
typedef struct {
    // Of the table, in bytes.
    UINT16 size;
    // Of the table: the version of IB_CL_INTERFACE that the driver asked for.
    UINT16 version;
    // The first argument of `process_mad` and of the verbs.
    IB_HANDLE hca;
    // Valid until `unregister`.
    const IB_VERBS *verbs;
    // Gives a request to the port's own agents, and gets their response. `received` tells how it
    // came from the fabric; it is null for a local request, whose M_Key is not checked. Fails with
    // IB_STATUS_UNSUPPORTED if no agent takes the request, and with IB_STATUS_NOT_FOUND if one
    // took it and has nothing to send. PASSIVE_LEVEL.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*process_mad)(IB_HANDLE hca, UINT16 port, const IB_COMPLETION *received, const IB_MAD *request, IB_MAD *response);
    // Null, so that programs post and poll by IOCTLs. Only ribs' own drivers put more here.
    const void *bypass;
} IB_HCA_REGISTRATION;

// What an IB_EVENT reports. Ignore kinds that you do not know.
typedef UINT32 IB_EVENT_KIND;
// The HCA was reset, powered down or removed, and its DMA has stopped. Objects made before
// this fail with IB_STATUS_LOST or do nothing, for good, and must
// still be destroyed. DMA buffers and mappings remain usable.
#define IB_EVENT_KIND_LOST 1
// The HCA works again, and objects can be made anew.
#define IB_EVENT_KIND_RESTORED 2
// The port became Active.
#define IB_EVENT_KIND_PORT_ACTIVE 3
// The port is no longer Active.
#define IB_EVENT_KIND_PORT_DOWN 4
// The port's LID or LMC changed.
#define IB_EVENT_KIND_LID_CHANGE 5
// The port's subnet prefix or GUID table changed.
#define IB_EVENT_KIND_GID_CHANGE 6
// The port's P_Key table changed.
#define IB_EVENT_KIND_PKEY_CHANGE 7
// The port has another subnet manager.
#define IB_EVENT_KIND_SM_CHANGE 8
// The subnet manager has forgotten the port's multicast memberships.
#define IB_EVENT_KIND_CLIENT_REREGISTER 9
// A CQ overran or could not be written.
#define IB_EVENT_KIND_CQ_ERROR 10
// A QP went to the Error state for a local cause that no completion gives.
#define IB_EVENT_KIND_QP_ERROR 11
// A port that is not Active gained or lost its link. This may take seconds to be noticed.
#define IB_EVENT_KIND_LINK_CHANGE 12
// A connected QP got its first packet while it was only ready to receive.
#define IB_EVENT_KIND_COMMUNICATION_ESTABLISHED 13
// A QP went to the Error state because its peer's request was not valid.
#define IB_EVENT_KIND_QP_REQUEST_ERROR 14
// A QP went to the Error state because its peer's request had no right to the memory.
#define IB_EVENT_KIND_QP_ACCESS_ERROR 15
// A QP in the Error state will take no more receives from its SRQ.
#define IB_EVENT_KIND_LAST_WQE_REACHED 16
// An armed SRQ has fewer receives than its limit, and is no longer armed.
#define IB_EVENT_KIND_SRQ_LIMIT_REACHED 17
// An SRQ has failed, and its QPs with it.
#define IB_EVENT_KIND_SRQ_ERROR 18
// An I/O unit has come or gone, or its controllers, its services or the ways to it have
// changed. Every client of the HCA gets it, whatever the unit, with a subject of zero.
#define IB_EVENT_KIND_IO_CHANGE 19

// Something that happened to an HCA, one of its ports, or a queue.
typedef struct {
    // What happened.
    IB_EVENT_KIND kind;
    // The port's, CQ's, QP's or SRQ's number, as the kind implies; otherwise zero.
    UINT32 subject;
} IB_EVENT;

#ifndef _WINDOWS_
// What ibbus offers an HCA driver. Later versions add members, so get one only by a query.
typedef struct {
    // The size, version and `context`.
    INTERFACE header;
    // Records the HCA. Fails with IB_STATUS_UNKNOWN_VERSION for a table that ibbus does not know,
    // and with IB_STATUS_BUSY if the stack already has an HCA. PASSIVE_LEVEL.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*register_)(IB_HANDLE context, const IB_HCA_REGISTRATION *hca);
    // Undoes `register`. Afterwards nothing calls the HCA driver. PASSIVE_LEVEL.
    // IRQL: PASSIVE_LEVEL
    void (*unregister)(IB_HANDLE context);
    // Reports the loss or return of the HCA, a port going Active or down, or a queue's error; ibbus
    // finds other changes itself. It calls no verb before it returns. At most DISPATCH_LEVEL.
    // IRQL: <= DISPATCH_LEVEL
    void (*report)(IB_HANDLE context, const IB_EVENT *event);
} IB_CL_INTERFACE;
// The version that this header declares.
#define IB_CL_INTERFACE_VERSION 1
#endif

// The way to a port or a multicast group.
typedef struct {
    // Ready for `Pd::make_address` of the Rust crate. For a group, `dgid` is the
    // MGID and `dlid` the MLID.
    IB_ADDRESS_VECTOR address;
    // The largest payload, in bytes.
    UINT16 mtu;
    // A packet lives for at most 4.096 microseconds times two to this power.
    UINT8 packet_lifetime;
    // Ignored.
    UINT8 reserved;
} IB_PATH;

// A multicast group's parameters.
typedef struct {
    // The way to it.
    IB_PATH path;
    // Its Q_Key.
    UINT32 qkey;
} IB_GROUP;

// The subnet administrator's records.
typedef struct {
    // A whole number of records, in network order; perhaps none.
    IB_BYTES bytes;
    // The distance between records, in bytes. Not zero.
    SIZE_T stride;
} IB_TABLE;

// The answer to a lookup.
typedef struct {
    // The service's UD QP.
    UINT32 qpn;
    // Its Q_Key.
    UINT32 qkey;
    // Up to 136 bytes.
    IB_BYTES private_data;
} IB_SERVICE;

// A request that came to an agent.
typedef struct {
    // In the form of IB_MAD_REQUEST.mad.
    IB_BYTES mad;
    // Where the response goes.
    IB_ADDRESS_VECTOR address;
    // The QP that the response goes to.
    UINT32 qpn;
} IB_MAD_ARRIVAL;

// What a IB_CM_EVENT reports. Ignore kinds that you do not know.
typedef UINT32 IB_CM_EVENT_KIND;
// A peer asks a listener for a connection, which the event's ID names. Call `accept` or
// `reject` within 30 s. Unless it is accepted, the request has no further event.
#define IB_CM_EVENT_KIND_REQUEST 1
// A peer asks a listener for its datagram QP. Call `answer` or `reject` likewise.
#define IB_CM_EVENT_KIND_LOOKUP 2
// The peer has accepted. Call `establish` or `reject` within 30 s.
#define IB_CM_EVENT_KIND_REPLY 3
// Both sides may send.
#define IB_CM_EVENT_KIND_ESTABLISHED 4
// The connection's last event. Take its QP to Error, or destroy it.
#define IB_CM_EVENT_KIND_ENDED 5
// The listener's last event.
#define IB_CM_EVENT_KIND_STOPPED 6

// Names a listener, a request, a lookup or a connection of one HCA. None is zero or used twice.
typedef UINT64 IB_CM_ID;

// The addresses with which a request to an IP port begins, as they go on the wire.
typedef struct {
    // Zero.
    UINT8 version;
    // 0x40 for IPv4 and 0x60 for IPv6.
    UINT8 ip_version;
    // The requester's port, in network order.
    UINT8 source_port[2];
    // The requester's address. An IPv4 address is the last four bytes, after zeros.
    UINT8 source[16];
    // The listener's address, likewise.
    UINT8 destination[16];
} IB_IP_HEADER;

// Why a connection was refused (IBA 12.6.7.2). A peer may give other reasons than these.
typedef UINT16 IB_REJECT_REASON;
// There is no QP to spare.
#define IB_REJECT_REASON_NO_QP 1
// Something else has run out.
#define IB_REJECT_REASON_NO_RESOURCES 3
// The sender has given up waiting.
#define IB_REJECT_REASON_TIMEOUT 4
// Nobody listens for the service.
#define IB_REJECT_REASON_INVALID_SERVICE_ID 8
// The service uses another kind of QP.
#define IB_REJECT_REASON_INVALID_TRANSPORT 9
// The receiver had a connection to that QP already, which it now ends. Try again.
#define IB_REJECT_REASON_STALE_CONNECTION 10
// The path's GID is not the port's. Ask for a fresh path.
#define IB_REJECT_REASON_INVALID_GID 12
// The path's LID is not the port's. Ask for a fresh path.
#define IB_REJECT_REASON_INVALID_LID 13
// The port cannot carry the path's MTU.
#define IB_REJECT_REASON_INVALID_MTU 26
// The peer's client refused, and the private data may say why.
#define IB_REJECT_REASON_CONSUMER 28
// The peer speaks another version of the protocol.
#define IB_REJECT_REASON_INVALID_CLASS_VERSION 31

// News of a listener or a connection.
typedef struct {
    // What happened.
    IB_CM_EVENT_KIND kind;
    // Why a connection ended; otherwise success.
    //
    // | Status | Cause |
    // |---|---|
    // | `SUCCESS` | Either side disconnected. |
    // | `REJECTED` | The peer refused; see `reason`. |
    // | `TIMEOUT` | The peer did not answer, or this client did not. |
    // | `CANCELLED` | This client gave up before the connection was established, or closed. |
    // | `STALE` | The peer has restarted, or the port has lost the LID, GID or P_Key. |
    // | `PORT_NOT_ACTIVE` | The port went down before the connection was established. |
    // | `LOST` | The HCA was lost. |
    IB_STATUS status;
    // What the event is about.
    IB_CM_ID id;
    // Of a request or a lookup for the service of an IP port, the addresses; otherwise null.
    const IB_IP_HEADER *ip;
    // From the peer's client, without any IP header.
    IB_BYTES private_data;
    // How long the packets of a connection that ended may still be on their way. Its QP should not
    // be connected again sooner.
    UINT32 time_wait_ms;
    // The peer's reason, if `status` is `REJECTED`.
    IB_REJECT_REASON reason;
    // Of a request or a lookup, the local port at which it came; otherwise zero.
    UINT16 port;
    // Likewise its partition, as that port's table has it.
    UINT16 pkey;
} IB_CM_EVENT;

// What a client offers ibbus. The functions are called one at a time, at DISPATCH_LEVEL. Those
// that the client has no use for may be null. Where one ends a request, its last argument is null
// unless `status` is success.
typedef struct {
    // Of the table, in bytes.
    UINT16 size;
    // Of the table: the version of IB_AL_INTERFACE that the client asked for.
    UINT16 version;
    // The first argument of the functions.
    IB_HANDLE context;
    // Reports an event of the HCA or of any of its ports and queues.
    // IRQL: DISPATCH_LEVEL
    void (*event)(IB_HANDLE context, const IB_EVENT *event);
    // Ends `send_mad` and `serve_class`. A response counts as success whatever its own status.
    // IRQL: DISPATCH_LEVEL
    void (*mad)(IB_HANDLE context, UINT64 token, IB_STATUS status, const IB_BYTES *response);
    // Ends `query_path`.
    // IRQL: DISPATCH_LEVEL
    void (*path)(IB_HANDLE context, UINT64 token, IB_STATUS status, const IB_PATH *path);
    // Ends `query_group` and `join`.
    // IRQL: DISPATCH_LEVEL
    void (*group)(IB_HANDLE context, UINT64 token, IB_STATUS status, const IB_GROUP *group);
    // Ends `query_table`.
    // IRQL: DISPATCH_LEVEL
    void (*table)(IB_HANDLE context, UINT64 token, IB_STATUS status, const IB_TABLE *table);
    // Ends `look_up`.
    // IRQL: DISPATCH_LEVEL
    void (*service)(IB_HANDLE context, UINT64 token, IB_STATUS status, const IB_SERVICE *service);
    // Brings a request to the agent of its class.
    // IRQL: DISPATCH_LEVEL
    void (*mad_request)(IB_HANDLE context, UINT64 token, const IB_MAD_ARRIVAL *request);
    // Reports on a listener or a connection.
    // IRQL: DISPATCH_LEVEL
    void (*cm)(IB_HANDLE context, UINT64 token, const IB_CM_EVENT *event);
} IB_CLIENT_CALLBACKS;

// A port's logical state (IBA 7.2.7).
typedef UINT8 IB_PORT_STATE;
// There is no link.
#define IB_PORT_STATE_DOWN 1
// There is a link, but no subnet manager has configured the port.
#define IB_PORT_STATE_INITIALIZE 2
// A subnet manager is configuring the port.
#define IB_PORT_STATE_ARMED 3
// The port carries traffic.
#define IB_PORT_STATE_ACTIVE 4

// A port as ibbus last saw it.
typedef struct {
    // The subnet prefix and the port's GUID.
    IB_GID gid;
    // The link's width times its speed, in Mb/s of signalling.
    UINT32 rate;
    // The base LID.
    UINT16 lid;
    // The subnet manager's LID.
    UINT16 sm_lid;
    // What the link carries, in bytes.
    UINT16 active_mtu;
    // What the port could carry, in bytes.
    UINT16 max_mtu;
    // The logical state.
    IB_PORT_STATE state;
    // The LID mask count.
    UINT8 lmc;
    // The service level that reaches the subnet manager.
    UINT8 sm_sl;
    // The link's width: 1, 4, 8 or 12.
    UINT8 lanes;
} IB_PORT_ATTRIBUTES;

// An entry of a port's P_Key table.
typedef struct {
    // Its place in the table.
    UINT16 index;
    // Its value, whose top bit means full membership.
    UINT16 pkey;
} IB_PKEY_ENTRY;

// How long a request is pursued.
typedef struct {
    // The wait for a response to each attempt. Not zero.
    UINT32 timeout_ms;
    // Attempts after the first.
    UINT32 retries;
} IB_PATIENCE;

// A MAD to send. Subnet management classes go out on QP0, all others on QP1.
typedef struct {
    // In network order: the common header, any RMPP header, the class's header, and the data. It
    // goes by RMPP, whose header ibbus fills in, if it is longer than 256 bytes or its RMPP header
    // says Active; otherwise it is padded with zeros. What arrives has the same form.
    //
    // A request goes under a transaction ID of ibbus's, and its response is given this one back.
    IB_BYTES mad;
    // The local port and the destination.
    IB_ADDRESS_VECTOR address;
    // The destination's QP, or zero for the special QP of the class.
    UINT32 qpn;
    // How long to wait for the response, and for each of RMPP's acknowledgements. A response by
    // RMPP that has begun is waited for until it stalls for 10 s.
    IB_PATIENCE patience;
} IB_MAD_REQUEST;

// A question to the subnet administrator about the path to a port.
typedef struct {
    // The local port.
    UINT16 port;
    // The partition.
    UINT16 pkey;
    // The destination.
    IB_GID dgid;
    // How long to wait for the answer.
    IB_PATIENCE patience;
    // A remembered path will do if it is younger than this and the subnet manager has not changed
    // since; one of any age, if the administrator does not answer. Zero asks for a fresh answer.
    UINT32 max_age_ms;
    // The service that the path is for, by which the administrator may choose it; or zero.
    UINT64 service_id;
} IB_PATH_REQUEST;

// A kind of multicast membership (IBA 15.2.5.17).
typedef UINT8 IB_JOIN_STATE;
// Sends and receives, and keeps the group in being.
#define IB_JOIN_STATE_FULL 1
// Sends only.
#define IB_JOIN_STATE_SEND_ONLY 4

// A question or request to the subnet administrator about a multicast group.
typedef struct {
    // The local port.
    UINT16 port;
    // The partition.
    UINT16 pkey;
    // The group.
    IB_GID mgid;
    // How long to wait for the answer.
    IB_PATIENCE patience;
    // For a join: the kind of membership.
    IB_JOIN_STATE join_state;
    // For a join: if not null, a group that does not exist is created with this one's parameters.
    const IB_GROUP *create_like;
} IB_GROUP_REQUEST;

// A question to the subnet administrator for all records of one kind that match (IBA 15.4.5).
typedef struct {
    // The local port.
    UINT16 port;
    // The kind of record, such as 0x11 for NodeRecord.
    UINT16 attribute;
    // The attribute modifier; zero for most records.
    UINT32 modifier;
    // The fields of `record` that must match.
    UINT64 component_mask;
    // In network order. Up to 200 bytes, which are padded with zeros.
    IB_BYTES record;
    // How long to wait for the answer to begin.
    IB_PATIENCE patience;
} IB_TABLE_REQUEST;

// A management class to serve. ibbus and the HCA keep performance, baseboard and communication
// management for themselves. The agent of class 0x01 is the port's subnet manager, and gets only
// traps and requests for SMInfo, by either kind of route.
typedef struct {
    // The local port.
    UINT16 port;
    // The management class.
    UINT8 management_class;
    // Its version.
    UINT8 class_version;
    // The vendor's OUI for classes 0x30 to 0x4f, and otherwise zero.
    UINT32 oui;
} IB_AGENT_REQUEST;

// A service to offer.
typedef struct {
    // The service; see also `IpProtocol::service_id` of the Rust crate.
    UINT64 service_id;
    // The local port, or zero for all.
    UINT16 port;
    // The partition, or zero for all.
    UINT16 pkey;
    // RC or UC for connections; UD for lookups.
    IB_QP_KIND kind;
    // How many requests may wait for the client's decision. Not zero. Any more are passed over,
    // and so are repeated by their senders.
    UINT16 backlog;
} IB_LISTEN_REQUEST;

// What one side brings to a connection. A UC QP has no use for depths, timers and retries.
typedef struct {
    // For the peer's client: up to 92 bytes in a request, or 56 after an IP header; 196 in a reply.
    IB_BYTES private_data;
    // See IB_QP_CONNECTION.access. The peer is not told.
    IB_ACCESS access;
    // See IB_QP_CONNECTION.min_rnr_timer. The peer is not told.
    UINT8 min_rnr_timer;
    // The most RDMA reads and atomics of the peer's that this side serves at once. It is lowered
    // to what the HCA and the peer can do.
    UINT8 responder_depth;
    // The most that this side has outstanding, lowered likewise.
    UINT8 requester_depth;
    // How often the peer repeats a send that finds no receive here: up to 6, or 7 for ever.
    UINT8 rnr_retry;
    // Whether the QP receives through a shared receive queue.
    BOOLEAN srq;
} IB_OFFER;

// A request for a connection.
typedef struct {
    // The peer's service.
    UINT64 service_id;
    // For the service of an IP port, the addresses; otherwise null.
    const IB_IP_HEADER *ip;
    // This side's terms.
    IB_OFFER offer;
    // As `query_path` gave it. The MTU may be lowered.
    IB_PATH path;
    // For each message of either side. Up to 15 retries.
    IB_PATIENCE patience;
    // RC or UC.
    IB_QP_KIND kind;
    // How often both QPs repeat a packet that is not acknowledged. Up to 7.
    UINT8 retry_count;
} IB_CONNECT_REQUEST;

// A question for the datagram QP of a service.
typedef struct {
    // The peer's service.
    UINT64 service_id;
    // For the service of an IP port, the addresses; otherwise null.
    const IB_IP_HEADER *ip;
    // For the peer's client: up to 216 bytes, or 180 after an IP header.
    IB_BYTES private_data;
    // As `query_path` gave it.
    IB_PATH path;
    // How long to wait for the answer. Up to 15 retries.
    IB_PATIENCE patience;
} IB_LOOKUP_REQUEST;

// What the two sides have agreed on.
typedef struct {
    // The service.
    UINT64 service_id;
    // The node GUID of the peer's HCA.
    UINT64 peer_guid;
    // Takes the QP to Ready to Receive and Ready to Send. Its path has the local port and the
    // peer's GID. Of a request that is yet to be accepted, it has no access and the greatest depths
    // that will do; see `Offer::applied_to` of the Rust crate.
    IB_QP_CONNECTION qp;
    // The kind of QP.
    IB_QP_KIND kind;
    // Takes the QP to Init.
    UINT16 pkey_index;
    // Zero.
    UINT32 reserved;
} IB_CONNECTION_INFO;

#ifndef _WINDOWS_
// What ibbus offers a client. Later versions add members, so get one only by a query.
//
// A request that is accepted ends in exactly one callback, with the `token` that the client chose
// for it; one that is refused has none. Apart from `open` and `close`, the functions run at up to
// DISPATCH_LEVEL, never block and never call back, so they may be called under the client's locks
// and from its callbacks.
//
// A request on QP1 ends as IB_STATUS_PORT_NOT_ACTIVE when its port goes down. The subnet
// administrator's answers map to IB_STATUS_NOT_FOUND for an unknown GID or group, and to
// IB_STATUS_BUSY if it is still busy at the last attempt.
//
// The functions that take a IB_CM_ID take the header's `context` and not a client, so they may be
// called for as long as the table is held. They give IB_STATUS_NOT_FOUND for what has ended.
//
// An HCA has up to 256 clients, each with up to 512 requests and 1,024 memberships; and up to 64
// agents, 1,024 listeners and 4,096 connections. Only the first 128 entries of a P_Key table are
// searched.
typedef struct {
    // The size, version and `context`.
    INTERFACE header;
    // The first argument of the verbs.
    IB_HANDLE hca;
    // The HCA driver's own table, of this table's version or a later one.
    const IB_VERBS *verbs;
    // The GUID of the child's port.
    UINT64 port_guid;
    // The child's port.
    UINT16 port;
    // The child's partition.
    UINT16 pkey;
    // Makes a client, whose callbacks may start before this returns. PASSIVE_LEVEL.
    // IRQL: PASSIVE_LEVEL
    IB_STATUS (*open)(IB_HANDLE context, const IB_CLIENT_CALLBACKS *callbacks, IB_HANDLE *client);
    // Cancels the client's requests, leaves its groups, stops its listeners, disconnects its
    // connections and waits for its last callback, but never for the fabric. PASSIVE_LEVEL, and
    // not from a callback.
    // IRQL: PASSIVE_LEVEL
    void (*close)(IB_HANDLE client);
    // Describes any port of the HCA. The answer already reflects an event when that is delivered.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*query_port)(IB_HANDLE client, UINT16 port, IB_PORT_ATTRIBUTES *attributes);
    // Finds a partition in a port's table, preferring full membership; or IB_STATUS_NOT_FOUND.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*find_pkey)(IB_HANDLE client, UINT16 port, UINT16 pkey, IB_PKEY_ENTRY *entry);
    // Sends a MAD; ends in `mad`. A request ends with its response. A response or a Send ends with
    // no bytes, once it has been posted or, by RMPP, acknowledged.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*send_mad)(IB_HANDLE client, UINT64 token, const IB_MAD_REQUEST *request);
    // Asks for a path; ends in `path`. Questions for one path share a query on the wire.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*query_path)(IB_HANDLE client, UINT64 token, const IB_PATH_REQUEST *request);
    // Asks for a group's parameters without joining it; ends in `group`.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*query_group)(IB_HANDLE client, UINT64 token, const IB_GROUP_REQUEST *request);
    // Joins a group; ends in `group`. Join again after an event that says that the port or its
    // subnet manager has changed; one `leave` undoes any number of joins.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*join)(IB_HANDLE client, UINT64 token, const IB_GROUP_REQUEST *request);
    // Gives up a membership. The port leaves the group when its last client has.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*leave)(IB_HANDLE client, UINT16 port, const IB_GID *mgid);
    // Has the client's requests and agents with this token end as IB_STATUS_CANCELLED, unless
    // they are already ending. Listeners and connections are not affected.
    // IRQL: <= DISPATCH_LEVEL
    void (*cancel)(IB_HANDLE client, UINT64 token);
    // Asks the subnet administrator for every record that matches; ends in `table`.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*query_table)(IB_HANDLE client, UINT64 token, const IB_TABLE_REQUEST *request);
    // Makes the client a port's agent of a class, whose requests come to `mad_request` with this
    // token. It outlasts a loss of the HCA, and ends in `mad` when it is cancelled.
    // IB_STATUS_BUSY if the class has an agent.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*serve_class)(IB_HANDLE client, UINT64 token, const IB_AGENT_REQUEST *request);
    // Offers a service. Its requests come to `cm` with this token, which may be before this
    // returns. It outlasts a loss of the HCA, and ends in
    // IB_CM_EVENT_KIND_STOPPED. IB_STATUS_BUSY if another listener
    // would get the same requests.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*listen)(IB_HANDLE client, UINT64 token, const IB_LISTEN_REQUEST *request, IB_CM_ID *listener);
    // Asks for a connection to the QP numbered `qpn`, which is in Init. Its events come to `cm`
    // with this token, which may be before this returns, and end in
    // IB_CM_EVENT_KIND_ENDED.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*connect)(IB_HANDLE client, UINT64 token, UINT32 qpn, const IB_CONNECT_REQUEST *request, IB_CM_ID *connection);
    // Asks a port for the datagram QP of a service (SIDR); ends in `service`, as
    // IB_STATUS_NOT_FOUND if nobody listens there.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*look_up)(IB_HANDLE client, UINT64 token, const IB_LOOKUP_REQUEST *request);
    // Tells what a QP needs for a connection, from when the peer's request or reply has come.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*query_connection)(IB_HANDLE context, IB_CM_ID id, IB_CONNECTION_INFO *info);
    // Accepts a request for the QP numbered `qpn`, which is Ready to Receive or to Send on the
    // offer's terms. From here on the connection has this token, and ends as that of `connect`
    // does.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*accept)(IB_HANDLE context, IB_CM_ID id, UINT64 token, UINT32 qpn, const IB_OFFER *offer);
    // On the active side, confirms a reply once the QP is Ready to Send, with up to 224 bytes. On
    // the passive side, says that the QP has received, which stands in for a lost confirmation.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*establish)(IB_HANDLE context, IB_CM_ID id, const IB_BYTES *private_data);
    // Answers a lookup.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*answer)(IB_HANDLE context, IB_CM_ID id, const IB_SERVICE *service);
    // Refuses a request or a reply, with up to 148 bytes, or a lookup, with up to 136.
    // IRQL: <= DISPATCH_LEVEL
    IB_STATUS (*reject)(IB_HANDLE context, IB_CM_ID id, IB_REJECT_REASON reason, const IB_BYTES *private_data);
    // Ends a listener, request, lookup or connection in whatever way its state needs, unless it is
    // already ending.
    // IRQL: <= DISPATCH_LEVEL
    void (*disconnect)(IB_HANDLE context, IB_CM_ID id);
} IB_AL_INTERFACE;
// The version that this header declares.
#define IB_AL_INTERFACE_VERSION 1
#endif

// An I/O controller's profile (IBA 16.3.3.4).
typedef struct {
    // Not zero.
    UINT64 guid;
    // The vendor's OUI.
    UINT32 vendor_id;
    // The vendor's number for it.
    UINT32 device_id;
    // The OUI of the enclosure's vendor.
    UINT32 subsystem_vendor_id;
    // That vendor's number for it.
    UINT32 subsystem_id;
    // The longest message that it takes, in bytes.
    UINT32 send_size;
    // The longest RDMA transfer that it makes, in bytes.
    UINT32 rdma_size;
    // The vendor's version of it.
    UINT16 device_version;
    // The kind of I/O.
    UINT16 io_class;
    // The kind within that class.
    UINT16 io_subclass;
    // The protocol that it speaks.
    UINT16 protocol;
    // The protocol's version.
    UINT16 protocol_version;
    // How many messages it can queue.
    UINT16 send_queue_depth;
    // Its place in the unit, from 1.
    UINT16 slot;
    // How many RDMA reads it serves at once.
    UINT8 rdma_read_depth;
    // The mask of the operations that it supports.
    UINT8 operations;
    // Meant to be UTF-8 that is padded with NULs, but exactly as the unit sent it.
    UINT8 name[64];
    // To be ignored.
    UINT64 reserved;
} IB_IO_CONTROLLER;

// A controller's service (IBA 16.3.3.5), and one way to it.
typedef struct {
    // What to connect to.
    UINT64 service_id;
    // Meant to be UTF-8 that is padded with NULs, but exactly as the unit sent it.
    UINT8 name[40];
    // The unit's port.
    IB_GID dgid;
    // The local port.
    UINT16 port;
    // The partition.
    UINT16 pkey;
    // To be ignored.
    UINT32 reserved;
} IB_IO_SERVICE;

#ifndef _WINDOWS_
// What ibbus knows of an I/O unit. The devices of a unit and of its controllers offer it, beside
// IB_AL_INTERFACE, whose `port` says nothing about where the unit is.
//
// Each function fills in up to `room` entries, in no certain order, and returns how many there are
// in all: none for a unit or a controller that has gone. With no room, the array may be null. GUIDs
// and IDs are in the host's byte order. The answers may change at any time, even between two calls,
// and IB_EVENT_KIND_IO_CHANGE follows.
typedef struct {
    // The size, version and `context`.
    INTERFACE header;
    // The unit's node GUID.
    UINT64 unit_guid;
    // On a controller's device, the controller's GUID; otherwise zero.
    UINT64 controller_guid;
    // Lists the unit's controllers, each once. At most DISPATCH_LEVEL.
    // IRQL: <= DISPATCH_LEVEL
    SIZE_T (*query_controllers)(IB_HANDLE context, IB_IO_CONTROLLER *controllers, SIZE_T room);
    // Lists a controller's services, each once for every pair of ports between which it can be
    // reached. At most DISPATCH_LEVEL.
    // IRQL: <= DISPATCH_LEVEL
    SIZE_T (*query_services)(IB_HANDLE context, UINT64 controller_guid, IB_IO_SERVICE *services, SIZE_T room);
} IB_IO_INTERFACE;
// The version that this header declares.
#define IB_IO_INTERFACE_VERSION 1
#endif

// Whose port numbers a service uses.
typedef UINT8 IB_IP_PROTOCOL;
// For connections: Linux's `RDMA_PS_TCP`.
#define IB_IP_PROTOCOL_TCP 6
// For datagram services: Linux's `RDMA_PS_UDP`.
#define IB_IP_PROTOCOL_UDP 17

// A control code, for buffered I/O. Each says what its input is, and what output that gives.
// Input past the structure is ignored unless it is described.
typedef UINT32 IB_IOCTL;
// IB_USER_OPEN gives IB_USER_OPENED. Once, before any other code.
#define IB_IOCTL_OPEN 2175852544
// IB_USER_PORT gives IB_PORT_ATTRIBUTES.
#define IB_IOCTL_QUERY_PORT 2175852548
// IB_USER_PORT gives IB_PKEY_ENTRY.
#define IB_IOCTL_FIND_PKEY 2175852552
// IB_USER_ATTRIBUTE gives IB_USER_ATTRIBUTE_DATA.
#define IB_IOCTL_QUERY_ATTRIBUTE 2175852556
// IB_USER_OBJECT: destroys an object of any kind, unless another still uses it. That rejects
// a request, and ends a connection, a listener, a membership or an agent.
#define IB_IOCTL_DESTROY 2175852560
// Gives the IB_USER_OBJECT of a channel, which is a queue of events.
#define IB_IOCTL_CREATE_CHANNEL 2175852564
// IB_USER_OBJECT: pends until the channel has an event. It can be cancelled, and it ends
// with an error when the channel, the open or the HCA goes.
#define IB_IOCTL_WAIT 2175852568
// IB_USER_OBJECT gives the channel's next IB_USER_EVENT and its data, or no bytes. An event
// whose data does not fit comes without it, and stays.
#define IB_IOCTL_READ 2175852572
// IB_USER_OBJECT gives the IB_USER_OBJECT of a watch, by which the channel gets the events of
// the HCA, its ports and this open's queues.
#define IB_IOCTL_WATCH 2175852576
// Gives the IB_USER_OBJECT of a protection domain.
#define IB_IOCTL_ALLOC_PD 2175852580
// IB_USER_MEMORY gives IB_USER_REGION: zeroed memory that ibbus maps into the process and
// registers. It may have any access, and works where DMA is double-buffered. Never give it to
// other I/O. Administrators only, unless the setting `UserMappings` is 1.
#define IB_IOCTL_ALLOCATE 2175852584
// IB_USER_MEMORY gives IB_USER_REGION: the caller's own memory, locked and registered within
// the limits of the verb `register_mdl`.
#define IB_IOCTL_REGISTER 2175852588
// IB_USER_ADDRESS gives IB_ADDRESS_HANDLE, which only a caller with a `queue_format` needs.
#define IB_IOCTL_MAKE_ADDRESS 2175852592
// IB_USER_CREATE_CQ gives IB_USER_CQ.
#define IB_IOCTL_CREATE_CQ 2175852596
// IB_USER_OBJECT gives as many of IB_COMPLETION as are there and fit.
#define IB_IOCTL_POLL_CQ 2175852600
// IB_USER_ARM_CQ.
#define IB_IOCTL_ARM_CQ 2175852604
// IB_USER_CREATE_SRQ gives IB_USER_SRQ.
#define IB_IOCTL_CREATE_SRQ 2175852608
// IB_USER_ARM_SRQ.
#define IB_IOCTL_ARM_SRQ 2175852612
// IB_USER_CREATE_QP gives IB_USER_QP.
#define IB_IOCTL_CREATE_QP 2175852616
// IB_USER_MODIFY_QP. A Q_Key with its top bit set needs an administrator.
#define IB_IOCTL_MODIFY_QP 2175852620
// IB_USER_CONNECT_QP.
#define IB_IOCTL_CONNECT_QP 2175852624
// IB_USER_OBJECT.
#define IB_IOCTL_RESET_QP 2175852628
// IB_USER_OBJECT gives IB_QP_STATE.
#define IB_IOCTL_QUERY_QP 2175852632
// IB_USER_ATTACH: has a UD QP receive a group's packets.
#define IB_IOCTL_ATTACH 2175852636
// IB_USER_ATTACH: undoes that.
#define IB_IOCTL_DETACH 2175852640
// IB_USER_POST and its IB_USER_SEND requests give IB_POSTED.
#define IB_IOCTL_POST_SENDS 2175852644
// IB_USER_POST and its IB_USER_DATAGRAM requests give IB_POSTED.
#define IB_IOCTL_POST_DATAGRAMS 2175852648
// IB_USER_POST and its IB_USER_RECEIVE requests give IB_POSTED, on a QP or an SRQ.
#define IB_IOCTL_POST_RECEIVES 2175852652
// IB_USER_QUERY_PATH gives the IB_USER_OBJECT that is the source of its one event.
#define IB_IOCTL_QUERY_PATH 2175852656
// IB_USER_GROUP gives the IB_USER_OBJECT that is the source of its one event.
#define IB_IOCTL_QUERY_GROUP 2175852660
// IB_USER_GROUP gives the IB_USER_OBJECT of a membership, whose one event has the outcome.
// An open has one membership for each group and port.
#define IB_IOCTL_JOIN 2175852664
// IB_USER_LISTEN gives the IB_USER_OBJECT of a listener.
#define IB_IOCTL_LISTEN 2175852668
// IB_USER_CONNECT and its private data give the IB_USER_OBJECT of a connection.
#define IB_IOCTL_CONNECT 2175852672
// IB_USER_ACCEPT and its private data give the IB_USER_OBJECT of a connection. It takes the
// QP from Init to Ready to Send, and uses up the request.
#define IB_IOCTL_ACCEPT 2175852676
// IB_USER_OBJECT and private data: after a reply, takes the connection's QP from Init to Ready
// to Send and confirms.
#define IB_IOCTL_ESTABLISH 2175852680
// IB_USER_REJECT and its private data: refuses a request, which it uses up, or a reply.
#define IB_IOCTL_REJECT 2175852684
// IB_USER_OBJECT: ends a connection, which still gets its last event.
#define IB_IOCTL_DISCONNECT 2175852688
// IB_USER_OBJECT gives IB_CONNECTION_INFO.
#define IB_IOCTL_QUERY_CONNECTION 2175852692
// IB_USER_MAD and its bytes give the IB_USER_OBJECT that is the source of its one event.
// Administrators only.
#define IB_IOCTL_SEND_MAD 2175852696
// IB_USER_SERVE gives the IB_USER_OBJECT of an agent. Administrators only.
#define IB_IOCTL_SERVE_CLASS 2175852700
// Gives IB_USER_PARTITIONS.
#define IB_IOCTL_QUERY_PARTITIONS 2175852704
// IB_USER_PARTITION. Administrators only.
#define IB_IOCTL_SET_PARTITION 2175852708
// Starts a sweep for I/O units, unless the setting `IocPollInterval` is 0. Administrators
// only.
#define IB_IOCTL_RESCAN 2175852712

// A question about a local port.
typedef struct {
    // From 1.
    UINT16 port;
    // The partition to find; otherwise ignored.
    UINT16 pkey;
} IB_USER_PORT;

// What any program may read from a local port's own agents (IBA 14.2.5, 16.1.3.5).
typedef UINT16 IB_LOCAL_ATTRIBUTE;
// NodeDescription.
#define IB_LOCAL_ATTRIBUTE_NODE_DESCRIPTION 1
// NodeInfo.
#define IB_LOCAL_ATTRIBUTE_NODE_INFO 2
// PortInfo, with an M_Key of zero.
#define IB_LOCAL_ATTRIBUTE_PORT_INFO 3
// A block of 32 entries of the P_Key table.
#define IB_LOCAL_ATTRIBUTE_PKEY_TABLE 4
// PortCounters.
#define IB_LOCAL_ATTRIBUTE_PORT_COUNTERS 5

// A question to a local port's own agents.
typedef struct {
    // From 1.
    UINT16 port;
    // What to get.
    IB_LOCAL_ATTRIBUTE attribute;
    // Of a table; otherwise ignored.
    UINT16 block;
    // Ignored.
    UINT16 reserved;
} IB_USER_ATTRIBUTE;

// Their answer.
typedef struct {
    // In network order, and followed by zeros.
    UINT8 bytes[64];
} IB_USER_ATTRIBUTE_DATA;

// What a IB_USER_EVENT reports, and what its data is. Ignore kinds that you do not know.
typedef UINT32 IB_USER_EVENT_KIND;
// An armed CQ has a completion. No data.
#define IB_USER_EVENT_KIND_COMPLETION 1
// News for a watch: an IB_EVENT.
#define IB_USER_EVENT_KIND_NOTICE 2
// The end of a question for a path: on success, a IB_PATH.
#define IB_USER_EVENT_KIND_PATH 3
// The end of a join or of a question about a group: on success, a IB_GROUP.
#define IB_USER_EVENT_KIND_GROUP 4
// The end of a MAD that was sent: its response, if it has one.
#define IB_USER_EVENT_KIND_MAD 5
// A request to an agent: a IB_USER_ARRIVAL, and the MAD.
#define IB_USER_EVENT_KIND_MAD_REQUEST 6
// A peer asks a listener for a connection: a IB_USER_INCOMING, and private data.
#define IB_USER_EVENT_KIND_REQUEST 7
// The peer has accepted: private data. Establish or reject within 30 s.
#define IB_USER_EVENT_KIND_REPLY 8
// Both sides may send: private data.
#define IB_USER_EVENT_KIND_ESTABLISHED 9
// A connection's last event: a IB_USER_ENDING, and private data.
#define IB_USER_EVENT_KIND_ENDED 10
// Events of the channel were dropped: with `QUEUE_FULL` only notices and requests, as too
// much was unread; with `NO_MEMORY`, any. No data.
#define IB_USER_EVENT_KIND_OVERFLOW 11

// An event, which its data follows.
typedef struct {
    // The handle that it is about; zero for an overflow.
    UINT64 source;
    // What happened.
    IB_USER_EVENT_KIND kind;
    // How a request or a connection ended; otherwise success.
    IB_STATUS status;
    // Of the data, in bytes.
    UINT32 length;
    // Ignored.
    UINT32 reserved;
} IB_USER_EVENT;

// A question to the subnet administrator about a path.
typedef struct {
    // The channel of its events.
    UINT64 channel;
    // The question.
    IB_PATH_REQUEST request;
} IB_USER_QUERY_PATH;

// A IB_GROUP_REQUEST, whose members these are.
typedef struct {
    // The channel of its events.
    UINT64 channel;
    // The group.
    IB_GID mgid;
    // How long to wait for the answer.
    IB_PATIENCE patience;
    // Read with `create`. A Q_Key with its top bit set needs an administrator.
    IB_GROUP like;
    // The local port.
    UINT16 port;
    // The partition.
    UINT16 pkey;
    // For a join: the kind of membership.
    IB_JOIN_STATE join_state;
    // For a join: whether a group that does not exist is created.
    BOOLEAN create;
    // Ignored.
    UINT8 reserved[6];
} IB_USER_GROUP;

// A service to offer, to RC or UC QPs.
typedef struct {
    // The channel of its events.
    UINT64 channel;
    // The service.
    IB_LISTEN_REQUEST request;
} IB_USER_LISTEN;

// An IB_OFFER, whose members these are.
typedef struct {
    // What the peer may do.
    IB_ACCESS access;
    // How long a peer that finds no receive waits.
    UINT8 min_rnr_timer;
    // The most reads and atomics of the peer's that this side serves at once.
    UINT8 responder_depth;
    // The most that this side has outstanding.
    UINT8 requester_depth;
    // How often the peer repeats a send that finds no receive here.
    UINT8 rnr_retry;
} IB_USER_OFFER;

// A IB_CONNECT_REQUEST, whose members these are. The rest of the
// input is its private data.
typedef struct {
    // The channel of its events.
    UINT64 channel;
    // A connected QP in Init.
    UINT64 qp;
    // The peer's service.
    UINT64 service_id;
    // As a question for it gave it.
    IB_PATH path;
    // For each message of either side.
    IB_PATIENCE patience;
    // This side's terms.
    IB_USER_OFFER offer;
    // Read with `has_ip`.
    IB_IP_HEADER ip;
    // Whether the service is that of an IP port.
    BOOLEAN has_ip;
    // How often both QPs repeat a packet.
    UINT8 retry_count;
    // Ignored.
    UINT16 reserved;
} IB_USER_CONNECT;

// A peer's request for a connection. Accept or reject it within 30 s.
typedef struct {
    // Its handle.
    UINT64 handle;
    // What is asked for, and by whom.
    IB_CONNECTION_INFO info;
    // Valid with `has_ip`.
    IB_IP_HEADER ip;
    // Whether the service is that of an IP port.
    BOOLEAN has_ip;
    // Ignored.
    UINT8 reserved[3];
} IB_USER_INCOMING;

// The answer to a request. The rest of the input is its private data.
typedef struct {
    // The channel of its events.
    UINT64 channel;
    // From the IB_USER_INCOMING.
    UINT64 request;
    // A QP of the request's kind and port, in Init.
    UINT64 qp;
    // This side's terms.
    IB_USER_OFFER offer;
} IB_USER_ACCEPT;

// A refusal. The rest of the input is its private data.
typedef struct {
    // A request, or a connection that has had a reply.
    UINT64 handle;
    // For the peer.
    IB_REJECT_REASON reason;
    // Ignored.
    UINT16 reserved[3];
} IB_USER_REJECT;

// How a connection ended.
typedef struct {
    // How long its QP should not be connected again.
    UINT32 time_wait_ms;
    // The peer's, if it refused.
    IB_REJECT_REASON reason;
    // Ignored.
    UINT16 reserved;
} IB_USER_ENDING;

// A IB_MAD_REQUEST, whose members these are. The rest of the input is
// the MAD.
typedef struct {
    // The channel of its events.
    UINT64 channel;
    // The local port and the destination.
    IB_ADDRESS_VECTOR address;
    // The destination's QP, or zero for the special QP of the class.
    UINT32 qpn;
    // How long to wait for the response.
    IB_PATIENCE patience;
} IB_USER_MAD;

// A management class to serve.
typedef struct {
    // The channel of its events.
    UINT64 channel;
    // The class and the port.
    IB_AGENT_REQUEST request;
} IB_USER_SERVE;

// Where the response to a MAD goes.
typedef struct {
    // The port.
    IB_ADDRESS_VECTOR address;
    // The QP.
    UINT32 qpn;
} IB_USER_ARRIVAL;

// The partitions, other than the default one, in which each port has an IPoIB adapter.
typedef struct {
    // Of the keys.
    UINT32 count;
    // With the membership bit.
    UINT16 pkeys[16];
} IB_USER_PARTITIONS;

// A change of the setting `Partitions`, which takes effect at once. Its other entries stay.
typedef struct {
    // With or without the membership bit.
    UINT16 pkey;
    // Whether to add the partition, or to remove it.
    BOOLEAN present;
    // Ignored.
    UINT8 reserved;
} IB_USER_PARTITION;

// An object, or the source of an event.
typedef struct {
    // Its handle.
    UINT64 handle;
} IB_USER_OBJECT;

// The first request of an open.
typedef struct {
    // IB_USER_VERSION.
    UINT32 version;
    // Zero, to post and poll by IOCTLs. The `ribs-user` library names here the format of queues
    // that it can work on by itself.
    UINT32 queue_format;
    // Zero, or the address of an aligned 32-bit word, which must stay until the open is closed.
    // ibbus stores 1 there when the HCA is stopped, powered down, reset or removed. It then puts
    // zeroed pages in place of all that it has mapped, which faults for a moment, and every
    // request fails with IB_STATUS_LOST.
    UINT64 lost;
} IB_USER_OPEN;

// Memory that is shared with the HCA, for a caller that has agreed on a `queue_format`.
typedef struct {
    // In the caller's process.
    UINT64 address;
    // In bytes.
    UINT64 length;
    // As the format has it.
    UINT32 layout[16];
} IB_USER_SHARED;

// What an open has.
typedef struct {
    // Of the HCA.
    IB_HCA_ATTRIBUTES attributes;
    // The newest that ibbus knows.
    UINT32 version;
    // The one that was asked for, if the HCA has it and the caller may have mappings; otherwise zero.
    UINT32 queue_format;
    // How many bytes the regions and queues of the caller's process may take on this HCA.
    UINT64 memory_limit;
    // Whether the caller was one when it opened the device.
    BOOLEAN administrator;
    // Ignored.
    UINT8 reserved[7];
    // With a `queue_format`.
    IB_USER_SHARED doorbells;
    // Likewise.
    IB_USER_SHARED records;
} IB_USER_OPENED;

// Memory to register.
typedef struct {
    // The protection domain.
    UINT64 pd;
    // Of the caller's own memory. Not read when ibbus allocates it.
    UINT64 address;
    // In bytes: at least 1, and under 2 GiB.
    UINT64 length;
    // What the region allows.
    IB_ACCESS access;
    // Ignored.
    UINT32 reserved;
} IB_USER_MEMORY;

// A new memory region.
typedef struct {
    // Its handle.
    UINT64 handle;
    // Where the caller's process has its first byte.
    UINT64 memory;
    // How requests name it.
    IB_REGION_INFO info;
} IB_USER_REGION;

// A destination of datagrams.
typedef struct {
    // The protection domain of the QPs that send there.
    UINT64 pd;
    // The way.
    IB_ADDRESS_VECTOR vector;
    // Ignored.
    UINT32 reserved;
} IB_USER_ADDRESS;

// A CQ to create.
typedef struct {
    // The channel of its events.
    UINT64 channel;
    // The least that will do.
    UINT32 depth;
    // Ignored.
    UINT32 reserved;
} IB_USER_CREATE_CQ;

// A new CQ.
typedef struct {
    // Its handle.
    UINT64 handle;
    // Its number and depth.
    IB_CQ_INFO info;
    // With a `queue_format`.
    IB_USER_SHARED ring;
} IB_USER_CQ;

// A request for one event of a CQ.
typedef struct {
    // The CQ.
    UINT64 cq;
    // For which completion.
    IB_ARM arm;
    // Ignored.
    UINT32 reserved;
} IB_USER_ARM_CQ;

// An SRQ to create.
typedef struct {
    // The protection domain.
    UINT64 pd;
    // The least that will do.
    IB_SRQ_CAPACITY capacity;
} IB_USER_CREATE_SRQ;

// A new SRQ.
typedef struct {
    // Its handle.
    UINT64 handle;
    // Its number and size.
    IB_SRQ_INFO info;
    // Ignored.
    UINT32 reserved;
    // With a `queue_format`.
    IB_USER_SHARED ring;
} IB_USER_SRQ;

// A request for one event of an SRQ.
typedef struct {
    // The SRQ.
    UINT64 srq;
    // As for the verb `arm_srq`.
    UINT32 limit;
    // Ignored.
    UINT32 reserved;
} IB_USER_ARM_SRQ;

// A QP to create: UD, RC or UC.
typedef struct {
    // The protection domain.
    UINT64 pd;
    // The CQ of its sends.
    UINT64 send_cq;
    // The CQ of its receives.
    UINT64 receive_cq;
    // Zero, or the SRQ of a connected QP.
    UINT64 srq;
    // Its kind, port and size.
    IB_QP_REQUEST request;
} IB_USER_CREATE_QP;

// A new QP.
typedef struct {
    // Its handle.
    UINT64 handle;
    // Its number and size.
    IB_QP_INFO info;
    // With a `queue_format`.
    IB_USER_SHARED rings;
} IB_USER_QP;

// The arguments of the verb `modify_qp`.
typedef struct {
    // The QP.
    UINT64 qp;
    // Its next state.
    IB_QP_CHANGE change;
} IB_USER_MODIFY_QP;

// The arguments of the verb `connect_qp`.
typedef struct {
    // The QP.
    UINT64 qp;
    // Its terms.
    IB_QP_CONNECTION connection;
    // Its next state.
    IB_QP_STATE state;
    // Ignored.
    UINT16 reserved[3];
} IB_USER_CONNECT_QP;

// A QP and a multicast group.
typedef struct {
    // The QP.
    UINT64 qp;
    // The group's GID.
    IB_GID mgid;
    // Its LID.
    UINT16 mlid;
    // Ignored.
    UINT16 reserved[3];
} IB_USER_ATTACH;

// A batch of requests, which follow it. Each is followed by its segments.
typedef struct {
    // The QP or SRQ.
    UINT64 queue;
    // Of the requests.
    UINT32 count;
    // Ignored.
    UINT32 reserved;
} IB_USER_POST;

// A IB_SEND_REQUEST, whose members these are. Its segments are followed
// by its inline data, and by as many bytes as make that a multiple of 8.
typedef struct {
    // Comes back in the completion.
    UINT64 id;
    // Read for all but sends.
    UINT64 remote_address;
    // What an atomic stores or adds.
    UINT64 operand;
    // What a swap must find.
    UINT64 compare;
    // Read for all but sends.
    UINT32 remote_key;
    // Options.
    IB_SEND_FLAGS flags;
    // Read with its flag.
    UINT32 immediate;
    // How many follow.
    UINT32 segments;
    // How many follow those.
    UINT32 inline_bytes;
    // Any but the receives.
    IB_OPERATION operation;
    // Ignored.
    UINT8 reserved[3];
} IB_USER_SEND;

// A IB_DATAGRAM, whose members these are.
typedef struct {
    // Comes back in the completion.
    UINT64 id;
    // The destination port.
    IB_ADDRESS_VECTOR address;
    // The destination QP.
    UINT32 qpn;
    // Its Q_Key.
    UINT32 qkey;
    // Options.
    IB_SEND_FLAGS flags;
    // Read with its flag.
    UINT32 immediate;
    // How many follow.
    UINT32 segments;
} IB_USER_DATAGRAM;

// A receive.
typedef struct {
    // Comes back in the completion.
    UINT64 id;
    // How many follow.
    UINT32 segments;
    // Ignored.
    UINT32 reserved;
} IB_USER_RECEIVE;

#pragma pack(pop)
