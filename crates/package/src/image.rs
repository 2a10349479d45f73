//! An image's checksum, its Authenticode hash and its embedded signature.

use std::mem::offset_of;

use der::{Decode, Encode, SliceReader};
use object::{
    LittleEndian as LE,
    pe::{self, ImageDataDirectory, ImageNtHeaders64, ImageOptionalHeader64},
    read::pe::PeFile64,
};
use rsa::sha2::{Digest, Sha256};

use crate::{
    Certificate, Signer,
    error::Fault,
    signature::{self, Hash, IndirectData, SPC_INDIRECT_DATA},
};

const CHANGED: &str = "it has changed since it was signed";

/// Signs a program, which unlike a driver is in no package.
pub fn sign_image(name: &str, bytes: &[u8], signer: &Signer) -> Result<Vec<u8>, crate::Error> {
    Image::parse(bytes)
        .and_then(|image| image.sign(signer))
        .map_err(|fault| fault.of(name.as_ref()))
}

pub struct Image<'a> {
    pub pe: PeFile64<'a>,
    /// Where the checksum lies in the file.
    checksum: usize,
    /// Where the directory entry of the certificate table lies.
    entry: usize,
    /// Where that table starts. It ends the file, and is empty if there is no signature.
    table: usize,
}

impl<'a> Image<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Fault> {
        let pe =
            PeFile64::parse(bytes).map_err(|error| format!("it is not a 64-bit image: {error}"))?;
        let headers = pe.dos_header().nt_headers_offset() as usize;
        let checksum = headers
            + offset_of!(ImageNtHeaders64, optional_header)
            + offset_of!(ImageOptionalHeader64, check_sum);
        let entry = headers
            + size_of::<ImageNtHeaders64>()
            + pe::IMAGE_DIRECTORY_ENTRY_SECURITY * size_of::<ImageDataDirectory>();
        let directory = pe.data_directories().iter().nth(pe::IMAGE_DIRECTORY_ENTRY_SECURITY);
        let (start, size) = directory.ok_or("it has no room for a signature")?.address_range();
        let (start, size) = (start as usize, size as usize);
        let table = match (start, size) {
            (0, 0) => bytes.len(),
            _ if start >= entry + size_of::<ImageDataDirectory>()
                && start + size == bytes.len() =>
            {
                start
            }
            _ => return Err("it does not end where its signature should".into()),
        };
        Ok(Self { pe, checksum, entry, table })
    }

    pub fn hash(&self) -> Hash {
        let bytes = self.pe.data();
        let hash = Sha256::new()
            .chain_update(&bytes[..self.checksum])
            .chain_update(&bytes[self.checksum + 4..self.entry])
            .chain_update(&bytes[self.entry + size_of::<ImageDataDirectory>()..self.table]);
        Hash::Image(hash.finalize().into())
    }

    pub fn checksum_is_right(&self) -> bool {
        let stated = self.pe.nt_headers().optional_header.check_sum.get(LE);
        stated == checksum(self.pe.data(), self.checksum)
    }

    /// The image with a signature in place of any that it had.
    pub fn sign(&self, signer: &Signer) -> Result<Vec<u8>, Fault> {
        let mut bytes = self.pe.data()[..self.table].to_vec();
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        bytes[self.entry..][..size_of::<ImageDataDirectory>()].fill(0);
        let statement = IndirectData::new(Image::parse(&bytes)?.hash())?;
        let table = certificate_table(&signature::sign(SPC_INDIRECT_DATA, &statement, signer)?);

        let entry = [bytes.len(), table.len()].map(|number| (number as u32).to_le_bytes()).concat();
        bytes[self.entry..][..entry.len()].copy_from_slice(&entry);
        bytes.extend(table);
        let checksum = checksum(&bytes, self.checksum);
        bytes[self.checksum..][..4].copy_from_slice(&checksum.to_le_bytes());
        Ok(bytes)
    }

    pub fn verify(&self, trusted: &Certificate) -> Result<(), Fault> {
        let table = &self.pe.data()[self.table..];
        let padded = table.get(8..).ok_or("it is not signed")?;
        let signed = SliceReader::new(padded)
            .and_then(|mut reader| der::AnyRef::decode(&mut reader)?.to_der())
            .ok()
            .filter(|signed| certificate_table(signed) == table)
            .ok_or("its signature is damaged")?;
        let statement = signature::verify(&signed, SPC_INDIRECT_DATA, trusted)?;
        if !statement.decode_as().is_ok_and(|data: IndirectData| data.states(self.hash())) {
            return Err(format!("its hash is not the signed one: {CHANGED}").into());
        }
        if !self.checksum_is_right() {
            return Err(format!("its checksum is wrong: {CHANGED}").into());
        }
        Ok(())
    }
}

/// One `WIN_CERTIFICATE`, of revision 2, that holds PKCS #7 signed data.
fn certificate_table(signed: &[u8]) -> Vec<u8> {
    let length = (8 + signed.len()).next_multiple_of(8);
    let mut table = [&(length as u32).to_le_bytes(), &[0, 2, 2, 0][..], signed].concat();
    table.resize(length, 0);
    table
}

/// The ones'-complement sum of the file's words but for the checksum at `field`, plus its length.
fn checksum(bytes: &[u8], field: usize) -> u32 {
    let counted = bytes.iter().enumerate().filter(|(at, _)| !(field..field + 4).contains(at));
    let sum = counted.fold(0, |sum: u32, (at, &byte)| {
        let sum = sum + (u32::from(byte) << (at % 2 * 8));
        (sum & 0xffff) + (sum >> 16)
    });
    sum + bytes.len() as u32
}
