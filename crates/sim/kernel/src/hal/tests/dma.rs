use std::ptr;

use super::*;
use crate::{
    Config, DmaMode, ImageId,
    abi::*,
    hal::{dma::*, scatter::*},
    mm::*,
    testing::*,
};

/// Where the list control routine leaves its list.
type Outcome = *mut *mut SCATTER_GATHER_LIST;

extern "win64" fn on_list(_: usize, _: usize, list: *mut SCATTER_GATHER_LIST, outcome: usize) {
    Kernel::with(|k| {
        assert_eq!(k.irql(), DISPATCH_LEVEL);
        k.write(outcome as Outcome, list);
    });
}

struct Driver<'a> {
    k: &'a Kernel,
    card: Card,
    adapter: *mut DMA_ADAPTER,
}

impl<'a> Driver<'a> {
    fn new(k: &'a Kernel, DmaAddressWidth: u32) -> Self {
        let card = Card::new(k);
        let description = DEVICE_DESCRIPTION {
            Version: DEVICE_DESCRIPTION_VERSION3,
            Master: 1,
            ScatterGather: 1,
            MaximumLength: u32::MAX,
            DmaAddressWidth,
            ..Default::default()
        };
        let mut map_registers = 0;
        let adapter = nt!(IoGetDmaAdapter(PDO, &description, &mut map_registers));
        assert_eq!(map_registers, 512);
        Self { k, card, adapter }
    }

    fn common_buffer(&self, length: u32) -> (*mut u8, u64) {
        let mut bus = 0;
        (AllocateCommonBuffer(self.k, self.adapter, length, &mut bus, 1), bus)
    }

    fn mdl(&self, bytes: &[u8]) -> *mut MDL {
        let buffer = self.k.allocate_pool(bytes.len(), *b"Test", ImageId::HOST);
        self.k.write_bytes(buffer, bytes);
        self.k.allocate_mdl(buffer, bytes.len() as u32, ImageId::HOST)
    }

    fn request(
        &self,
        mdl: *mut MDL,
        (offset, length): (u64, u32),
        flags: u32,
        to_device: bool,
    ) -> Result<(Outcome, *mut u64), NTSTATUS> {
        let (outcome, context): (Outcome, _) = (pool(), pool::<[u64; 16]>().cast());
        InitializeDmaTransferContext(self.k, self.adapter, context);
        let status = GetScatterGatherListEx(
            self.k,
            self.adapter,
            PDO,
            context,
            mdl,
            offset,
            length,
            flags,
            Some(on_list),
            outcome.addr(),
            to_device.into(),
            0,
            0,
            ptr::null_mut(),
        );
        if status == STATUS_SUCCESS { Ok((outcome, context)) } else { Err(status) }
    }

    fn list(&self, outcome: Outcome) -> *mut SCATTER_GATHER_LIST {
        self.k
            .wait_until("a list", Some(Duration::from_secs(1)), || !self.k.read(outcome).is_null());
        self.k.read(outcome)
    }

    /// The list for a new buffer of 8 bytes, and its bus address.
    fn map(&self, to_device: bool) -> (*mut MDL, *mut SCATTER_GATHER_LIST, u64) {
        let mdl = self.mdl(b"original");
        let list = self.list(self.request(mdl, (0, 8), 0, to_device).unwrap().0);
        (mdl, list, self.elements(list)[0].0)
    }

    fn elements(&self, list: *mut SCATTER_GATHER_LIST) -> Vec<(u64, usize)> {
        let first = list.wrapping_add(1).cast::<SCATTER_GATHER_ELEMENT>();
        let elements = (0..self.k.read(list).NumberOfElements as usize)
            .map(|i| self.k.read(first.wrapping_add(i)));
        elements.map(|element| (element.Address, element.Length as usize)).collect()
    }

    fn put(&self, list: *mut SCATTER_GATHER_LIST, to_device: bool) {
        PutScatterGatherList(self.k, self.adapter, list, to_device.into());
    }

    fn device_reads(&self, address: u64, length: usize) -> Vec<u8> {
        self.card.act(move |host| {
            let mut data = vec![0; length];
            host.dma_read(address, &mut data).map_or(Vec::new(), |()| data)
        })
    }

    fn device_writes(&self, address: u64, data: &'static [u8]) {
        _ = self.card.act(move |host| host.dma_write(address, data));
    }
}

fn drive<T: 'static>(dma: DmaMode, body: impl FnOnce(&Driver<'_>) -> T + 'static) -> T {
    run_on(Config { dma, ..config() }, |k| body(&Driver::new(k, 64))).unwrap()
}

#[test]
fn a_common_buffer_is_shared_within_the_address_width() {
    for width in [32, 64] {
        run(move |k| {
            let driver = Driver::new(k, width);
            let (memory, bus) = driver.common_buffer(100);
            assert_eq!((bus % 4096, memory.addr() % 4096, bus >> 32 != 0), (0, 0, width == 64));
            assert_ne!(bus, MmGetPhysicalAddress(k, memory.addr()));
            driver.device_writes(bus + 1, b"ab");
            k.write(memory, b'_');
            assert_eq!(driver.device_reads(bus, 4), b"_ab\xcd");
            FreeCommonBuffer(k, driver.adapter, 100, bus, memory, 1);
            PutDmaAdapter(k, driver.adapter);
            nt!(MmUnmapIoSpace(driver.card.registers, BAR_SIZE));
            k.unload_image(ImageId::HOST);
        });
    }
}

#[test]
fn a_chain_is_mapped_page_by_page() {
    for mode in [DmaMode::Remapped, DmaMode::Bounced] {
        drive(mode, |driver| {
            let bytes: Vec<u8> = (0..6010).map(|i| (i % 251) as u8).collect();
            let (first, second) = (driver.mdl(&bytes[..10]), driver.mdl(&bytes[10..]));
            driver.k.update(first, |mdl| mdl.Next = second);
            let list = driver.list(driver.request(first, (4, 6000), 0, true).unwrap().0);
            let elements = driver.elements(list);
            assert_eq!(elements.iter().map(|e| e.1).collect::<Vec<_>>(), [6, 4096, 1898]);
            let seen =
                elements.iter().flat_map(|&(address, length)| driver.device_reads(address, length));
            assert_eq!(seen.collect::<Vec<_>>(), bytes[4..6004]);
        });
    }
}

#[test]
fn bounced_data_arrives_only_when_the_list_is_put() {
    let contents = |driver: &Driver<'_>| {
        let (mdl, list, bus) = driver.map(false);
        let contents = || driver.k.read_bytes(driver.k.read(mdl).virtual_address(), 8);
        driver.device_writes(bus, b"new");
        let before = contents();
        driver.put(list, false);
        [before, contents()]
    };
    assert_eq!(drive(DmaMode::Remapped, contents), [b"newginal"; 2]);
    assert_eq!(drive(DmaMode::Bounced, contents), [b"original", b"new\xbd\xbd\xbd\xbd\xbd"]);
}

#[test]
fn requests_wait_for_map_registers_or_fail() {
    drive(DmaMode::Bounced, |driver| {
        let mdl = driver.mdl(&vec![0; 513 * PAGE_SIZE]);
        let request = |pages: u32, flags| driver.request(mdl, (0, pages * 4096), flags, true);
        assert_eq!(request(513, 0), Err(STATUS_INSUFFICIENT_RESOURCES));
        assert_eq!(request(1, DMA_FAIL_ON_BOUNCE), Err(STATUS_NOT_SUPPORTED));
        let lists = [(); 4].map(|()| driver.list(request(512, 0).unwrap().0));
        assert_eq!(request(1, DMA_SYNCHRONOUS_CALLBACK), Err(STATUS_INSUFFICIENT_RESOURCES));
        let (cancelled, kept) = (request(1, 0).unwrap(), request(1, 0).unwrap());
        assert!(driver.list(kept.0).is_null());
        assert_eq!(CancelAdapterChannel(driver.k, driver.adapter, PDO, cancelled.1), 1);
        driver.put(lists[0], true);
        assert!(!driver.list(kept.0).is_null() && driver.list(cancelled.0).is_null());
        assert_eq!(CancelAdapterChannel(driver.k, driver.adapter, PDO, kept.1), 0);
    });
}

#[test]
fn a_built_list_needs_the_calculated_size() {
    drive(DmaMode::Remapped, |&Driver { k, adapter, .. }| {
        let buffer = k.allocate_pool(5000, *b"Test", ImageId::HOST);
        let (mdl, address, mut size) =
            (k.allocate_mdl(buffer, 5000, ImageId::HOST), buffer.addr(), 0);
        CalculateScatterGatherList(
            k,
            adapter,
            ptr::null_mut(),
            address,
            5000,
            &mut size,
            ptr::null_mut(),
        );
        let (list, outcome): (_, Outcome) =
            (k.allocate_pool(size as usize, *b"List", ImageId::HOST).cast(), pool());
        let build = |size| {
            BuildScatterGatherList(
                k,
                adapter,
                PDO,
                mdl,
                address,
                5000,
                Some(on_list),
                outcome.addr(),
                1,
                list,
                size,
            )
        };
        assert_eq!([size - 1, size].map(build), [STATUS_BUFFER_TOO_SMALL, STATUS_SUCCESS]);
        assert_eq!((k.read(outcome), k.read(list).NumberOfElements), (list, 2));
    });
}

#[test]
fn stray_dma_and_misuse_stop() {
    let stops = |words, body: fn(&Driver<'_>)| {
        assert_stops(DRIVER_VERIFIER_DMA_VIOLATION, words, move |k| body(&Driver::new(k, 64)));
    };
    stops("not mapped", |d| _ = d.device_reads(d.common_buffer(8).1 & 0xffff_ffff, 1));
    stops("past its mapping's end", |d| _ = d.device_reads(d.common_buffer(8).1, 9));
    stops("wrote 1 bytes", |d| d.device_writes(d.map(true).2, b"x"));
    stops("against its mapping's direction", |d| _ = d.device_reads(d.map(false).2, 1));
    stops("not mapped", |d| {
        let (_, list, bus) = d.map(true);
        d.put(list, true);
        d.device_reads(bus, 1);
    });
    stops("wrong direction", |d| d.put(d.map(true).1, false));
    stops("put that is not mapped", |d| d.put(pool(), false));
    stops("ends outside its MDLs", |d| _ = d.request(d.mdl(b"four"), (1, 4), 0, true));
    stops("1 common buffers and 1 scatter", |d| {
        _ = (d.common_buffer(8), d.map(true));
        PutDmaAdapter(d.k, d.adapter);
    });
    stops("FreeCommonBuffer", |d| {
        let (memory, bus) = d.common_buffer(8);
        FreeCommonBuffer(d.k, d.adapter, 9, bus, memory, 1);
    });
    assert_violates("mapped for DMA", |k| {
        k.free_pool(k.read(Driver::new(k, 64).map(true).0).virtual_address())
    });
    assert_violates("a DMA transfer", |k| k.free_mdl(Driver::new(k, 64).map(true).0));
}

#[test]
fn the_table_checks_the_irql() {
    assert_violates("AllocateCommonBuffer was called at IRQL 2", |k| {
        let adapter = Driver::new(k, 64).adapter;
        type Allocate = extern "win64" fn(*mut DMA_ADAPTER, u32, *mut u64, BOOLEAN) -> *mut u8;
        let member = ribs_wdk_abi::layout("DMA_OPERATIONS.AllocateCommonBuffer").offset;
        let allocate: Allocate = k.read(k.read(adapter).DmaOperations.wrapping_add(member).cast());
        assert_eq!(k.block(allocate(adapter, 24, &mut 0, 1).addr()).unwrap().size, 24);
        k.at_irql(DISPATCH_LEVEL, || allocate(adapter, 24, &mut 0, 1))
    });
}

#[test]
fn a_list_without_a_routine_keeps_the_adapter_until_it_is_freed() {
    drive(DmaMode::Remapped, |driver| {
        let Driver { k, adapter, .. } = *driver;
        let (mdl, context) = (driver.mdl(b"data"), pool::<[u64; 16]>().cast());
        let mut info = [1, 0, 0, 0, 0];
        GetDmaTransferInfo(k, adapter, mdl, 0, 4, 1, info.as_mut_ptr());
        let [_, 1, 1, size, _] = info else { panic!("{info:?} is not one page") };
        let (buffer, mut list) =
            (k.allocate_pool(size as usize, *b"List", ImageId::HOST), ptr::null_mut());
        InitializeDmaTransferContext(k, adapter, context);
        let flags = DMA_SYNCHRONOUS_CALLBACK;
        BuildScatterGatherListEx(
            k,
            adapter,
            PDO,
            context,
            mdl,
            0,
            4,
            flags,
            None,
            0,
            1,
            buffer.cast(),
            size,
            0,
            0,
            &mut list,
        );
        assert_eq!(driver.request(mdl, (0, 4), flags, true), Err(STATUS_INSUFFICIENT_RESOURCES));
        FreeAdapterObject(k, adapter, DeallocateObjectKeepRegisters);
        assert!(driver.request(mdl, (0, 4), flags, true).is_ok());
        assert_eq!(driver.device_reads(driver.elements(list)[0].0, 4), b"data");
    });
}
