//! A request's buffer: the kernel's one copy of the input, and then the output.

use ibbus::{
    Result, Status,
    user::{Ioctl, UserObject},
};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use crate::require;

/// One IOCTL.
pub struct Call<'a> {
    pub code: Ioctl,
    pub is_32_bit: bool,
    /// Aligned to 8 bytes, and as long as the input and the output.
    pub buffer: &'a mut [u8],
    pub input_length: usize,
    pub output_length: usize,
}

/// The `T` with which `bytes` start, and the rest of them.
pub(crate) fn parse<T: TryFromBytes>(bytes: &[u8]) -> Result<(T, &[u8])> {
    require(bytes.len() >= size_of::<T>(), Status::SHORT_BUFFER)?;
    T::try_read_from_prefix(bytes).map_err(|_| Status::INVALID_PARAMETER)
}

impl Call<'_> {
    pub(crate) fn input<T: TryFromBytes>(&self) -> Result<T> {
        parse(self.buffer.get(..self.input_length).unwrap_or_default()).map(|(input, _)| input)
    }

    /// The channel of an [`Ioctl::WAIT`], whose buffer is non-paged for as long as it pends.
    pub fn awaited(&self) -> Result<u64> {
        require(self.buffer.len() <= 512, Status::LIMIT_REACHED)?;
        self.input().map(|UserObject { handle }| handle)
    }

    /// Where the output goes, over the input.
    pub(crate) fn output(&mut self) -> &mut [u8] {
        self.buffer.get_mut(..self.output_length).unwrap_or_default()
    }

    /// Gives `handle` the input and the bytes after it, once the reply is known to fit. Returns the
    /// reply's length.
    #[inline(never)]
    pub(crate) fn serve<T: TryFromBytes, R: Immutable + IntoBytes>(
        &mut self,
        handle: impl FnOnce(&T, &[u8]) -> Result<R>,
    ) -> Result<usize> {
        require(self.output_length >= size_of::<R>(), Status::SHORT_BUFFER)?;
        let (input, rest) = parse(self.buffer.get(..self.input_length).unwrap_or_default())?;
        let reply = handle(&input, rest)?;
        reply.write_to_prefix(self.output()).map_err(|_| Status::SHORT_BUFFER)?;
        Ok(size_of::<R>())
    }

    /// Widens an address. A 32-bit caller may have extended its sign, or set only the low half.
    pub(crate) fn widener(&self) -> impl Fn(u64) -> u64 + use<> {
        let mask = if self.is_32_bit { u32::MAX.into() } else { u64::MAX };
        move |address| address & mask
    }
}
