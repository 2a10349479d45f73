//! The images that are mapped: loading, unloading and naming their code.

mod exception;
mod pe;
mod stack;

use std::{cell::RefCell, ops::Range, path::PathBuf, rc::Rc};

pub(crate) use exception::EXPORTS;
use memmap2::MmapRaw;
pub use pe::LoadError;
pub(crate) use stack::Origin;

use crate::{Kernel, Machine, abi::*, sched::Frame};

/// Names an image, and through it the driver that owns a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ImageId(usize);

impl ImageId {
    /// The kernel itself, which is never unloaded.
    pub const KERNEL: Self = Self(0);
    /// Host code that stands in for a driver.
    pub const HOST: Self = Self(1);
}

/// A mapped `.sys` file. Its addresses stay reserved after it is unloaded, so that a late call
/// faults and can be named.
#[derive(Default)]
pub struct Image {
    pub name: String,
    memory: Option<MmapRaw>,
    entry_point: usize,
    /// The file, for its unwind tables.
    file: Vec<u8>,
    pdb: Option<PathBuf>,
}

impl Image {
    pub fn base(&self) -> usize {
        self.memory.as_ref().map_or(0, |memory| memory.as_ptr().addr())
    }

    pub fn size(&self) -> usize {
        self.memory.as_ref().map_or(0, MmapRaw::len)
    }

    /// The address of `DriverEntry`.
    pub fn entry_point(&self) -> usize {
        self.base() + self.entry_point
    }

    fn range(&self) -> Range<usize> {
        self.base()..self.base() + self.size()
    }
}

pub(crate) struct State {
    /// By [`ImageId`].
    images: RefCell<Vec<Rc<Image>>>,
    unloaded: RefCell<Vec<ImageId>>,
}

impl Default for State {
    fn default() -> Self {
        let named = |name: &str| Rc::new(Image { name: name.into(), ..Image::default() });
        let images = RefCell::new(vec![named("the kernel"), named("host code")]);
        Self { images, unloaded: RefCell::default() }
    }
}

impl Machine {
    /// The drivers' images that are mapped, oldest first.
    pub fn images(&self) -> Vec<Rc<Image>> {
        let k = &self.kernel;
        let ids = (0..k.loader.images.borrow().len()).map(ImageId);
        let images = ids.filter(|&id| !k.is_unloaded(id)).map(|id| k.image(id));
        images.filter(|image| image.memory.is_some()).collect()
    }
}

impl Kernel {
    /// Maps the driver in `file`, without running it. `pdb` only names the frames of a stop.
    pub fn load_image(
        &self,
        name: &str,
        file: &[u8],
        pdb: Option<PathBuf>,
    ) -> Result<ImageId, LoadError> {
        let (memory, entry_point) = pe::map(file, self.random(1 << 40..1 << 48) as u64)?;
        let image =
            Image { name: name.into(), memory: Some(memory), entry_point, file: file.into(), pdb };
        let mut images = self.loader.images.borrow_mut();
        images.push(Rc::new(image));
        Ok(ImageId(images.len() - 1))
    }

    pub fn image(&self, id: ImageId) -> Rc<Image> {
        self.loader.images.borrow()[id.0].clone()
    }

    /// [`ImageId::HOST`] for an address outside every image.
    pub fn image_at(&self, address: usize) -> ImageId {
        let images = self.loader.images.borrow();
        let index = images.iter().position(|image| image.range().contains(&address));
        index.map_or(ImageId::HOST, ImageId)
    }

    /// The addresses of every image, loaded or not.
    pub(crate) fn image_ranges(&self) -> Vec<Range<usize>> {
        self.loader.images.borrow().iter().map(|image| image.range()).collect()
    }

    pub(crate) fn is_unloaded(&self, id: ImageId) -> bool {
        self.loader.unloaded.borrow().contains(&id)
    }

    /// Unmaps an image, and stops the machine if the driver has left anything behind.
    pub(crate) fn unload_image(&self, id: ImageId) {
        let image = self.image(id);
        let inside = |frame: &Frame| match frame {
            Frame::Call { routine: rip, .. } => image.range().contains(rip),
            Frame::Export { site, .. } | Frame::Trap(site) => image.range().contains(&site.rip),
        };
        let threads = self.all_threads();
        let running = threads.iter().find(|thread| thread.frames.borrow().iter().any(inside));
        let running = running.map(|thread| format!("'{}' runs its code", thread.name));
        drop(threads);
        let held = || self.pinned(image.range()).map(|what| format!("it holds {what}"));
        if let Some(reason) = running.or_else(held) {
            let rule = format!("{} was unloaded while {reason}", image.name);
            self.bug_check(DRIVER_UNLOADED_WITHOUT_CANCELLING_PENDING_OPERATIONS, rule);
        }
        let leaks: Vec<_> = crate::LEAK_CHECKS.iter().flat_map(|check| check(self, id)).collect();
        if !leaks.is_empty() {
            self.violation(format_args!("{} leaked {}", image.name, leaks.join(", ")));
        }
        self.check_freed_memory(id);
        self.release_range(image.range(), &image.name);
        if let Some(memory) = &image.memory {
            crate::mm::protect(memory, 0..memory.len(), libc::PROT_NONE);
            self.loader.unloaded.borrow_mut().push(id);
        }
    }
}
