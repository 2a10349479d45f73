//! A packet's invariant and variant CRCs (7.8).

#[cfg(feature = "simd")]
pub use simd::{invariant, variant};
#[cfg(not(feature = "simd"))]
pub use tables::{invariant, variant};

const VARIANT: crc::Algorithm<u16> = crc::Algorithm {
    width: 16,
    poly: 0x100b,
    init: 0xffff,
    refin: true,
    refout: true,
    xorout: 0xffff,
    check: 0x0a3d,
    residue: 0x556f,
};

#[cfg(any(test, not(feature = "simd")))]
mod tables {
    use crc::{CRC_32_ISO_HDLC, Crc, Table};

    pub fn invariant(parts: [&[u8]; 2]) -> u32 {
        static ICRC: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISO_HDLC);
        let mut digest = ICRC.digest();
        parts.iter().for_each(|part| digest.update(part));
        digest.finalize()
    }

    pub fn variant(bytes: &[u8]) -> u16 {
        static VCRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&super::VARIANT);
        VCRC.checksum(bytes)
    }
}

#[cfg(feature = "simd")]
mod simd {
    extern crate std;

    use std::sync::LazyLock;

    use crc_fast::{CrcAlgorithm, CrcParams, Digest};

    pub fn invariant(parts: [&[u8]; 2]) -> u32 {
        let mut digest = Digest::new(CrcAlgorithm::Crc32IsoHdlc);
        parts.iter().for_each(|part| digest.update(part));
        digest.finalize() as u32
    }

    pub fn variant(bytes: &[u8]) -> u16 {
        static VCRC: LazyLock<CrcParams> = LazyLock::new(|| {
            let crc::Algorithm { width, poly, init, refin, xorout, check, .. } = super::VARIANT;
            CrcParams::new(
                "VCRC",
                width,
                poly.into(),
                init.into(),
                refin,
                xorout.into(),
                check.into(),
            )
        });
        crc_fast::checksum_with_params(*VCRC, bytes) as u16
    }

    #[test]
    fn it_agrees_with_the_tables_at_every_length_and_alignment() {
        let bytes: std::vec::Vec<_> = (0..4300_u32).map(|it| (it * it / 7) as u8).collect();
        for length in (0..600).chain([2074, 4126, 4200]) {
            let bytes = &bytes[length % 17..][..length];
            let parts = bytes.split_at(length.min(20)).into();
            assert_eq!(variant(bytes), super::tables::variant(bytes), "{length}");
            assert_eq!(invariant(parts), super::tables::invariant(parts), "{length}");
        }
    }
}
