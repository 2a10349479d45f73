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
