//! Catalogs: signed lists of the hashes of a package's files.

use std::time::SystemTime;

use der::{
    Any, Decode, Encode, Sequence,
    asn1::{BmpString, ObjectIdentifier as Oid, OctetString, SetOfVec, UtcTime},
};
use x509_cert::{attr::Attribute, ext::Extension, spki::AlgorithmIdentifierOwned};

use crate::{
    Certificate, Signer,
    error::Fault,
    signature::{self, Hash, IndirectData, SPC_INDIRECT_DATA, algorithm, attribute},
};

const CTL: Oid = Oid::new_unwrap("1.3.6.1.4.1.311.10.1");
const CATALOG_LIST: Oid = Oid::new_unwrap("1.3.6.1.4.1.311.12.1.1");
const CATALOG_LIST_MEMBER2: Oid = Oid::new_unwrap("1.3.6.1.4.1.311.12.1.3");
const CAT_NAMEVALUE: Oid = Oid::new_unwrap("1.3.6.1.4.1.311.12.2.1");
const CAT_MEMBERINFO2: Oid = Oid::new_unwrap("1.3.6.1.4.1.311.12.2.3");

/// A certificate trust list, as catalogs use it.
#[derive(Sequence)]
pub struct Catalog {
    usage: Vec<Oid>,
    identifier: OctetString,
    made: UtcTime,
    algorithm: AlgorithmIdentifierOwned,
    members: Vec<Member>,
    #[asn1(context_specific = "0")]
    extensions: Vec<Extension>,
}

#[derive(Sequence)]
struct Member {
    hash: OctetString,
    attributes: SetOfVec<Attribute>,
}

#[derive(Sequence)]
struct NameValue {
    name: BmpString,
    flags: u32,
    value: OctetString,
}

impl Catalog {
    /// The signed catalog of the files that have these names and hashes.
    pub fn write(files: &[(&str, Hash)], signer: &Signer) -> Result<Vec<u8>, Fault> {
        let members = files.iter().map(|&(name, hash)| Member::new(name, hash));
        let mut members = members.collect::<der::Result<Vec<_>>>()?;
        members.sort_by(|a, b| a.hash.cmp(&b.hash));
        let system = OctetString::new(NameValue::new("OS", "_v100_X64")?.to_der()?)?;
        let catalog = Self {
            usage: vec![CATALOG_LIST],
            identifier: OctetString::new(&Hash::flat(&members.to_der()?).bytes()[..16])?,
            made: UtcTime::from_system_time(SystemTime::now())?,
            algorithm: algorithm(CATALOG_LIST_MEMBER2),
            members,
            extensions: vec![Extension {
                extn_id: CAT_NAMEVALUE,
                critical: false,
                extn_value: system,
            }],
        };
        signature::sign(CTL, &catalog, signer)
    }

    pub fn verify(bytes: &[u8], trusted: &Certificate) -> Result<Self, Fault> {
        let content = signature::verify(bytes, CTL, trusted)?;
        Ok(content.decode_as().map_err(|_| "its signed content is not a catalog")?)
    }

    /// Like Windows, goes by the hash alone.
    pub fn lists(&self, hash: Hash) -> bool {
        self.members.iter().any(|member| member.hash.as_bytes() == hash.bytes())
    }
}

impl Member {
    fn new(name: &str, hash: Hash) -> der::Result<Self> {
        // An empty choice: [0] for an image, [2] for a flat file.
        let kind = match hash {
            Hash::Image(_) => [0x80, 0],
            Hash::Flat(_) => [0x82, 0],
        };
        let attributes = [
            attribute(CAT_MEMBERINFO2, &Any::from_der(&kind)?)?,
            attribute(CAT_NAMEVALUE, &NameValue::new("File", &name.to_lowercase())?)?,
            attribute(CAT_NAMEVALUE, &NameValue::new("OSAttr", "2:10.0")?)?,
            attribute(SPC_INDIRECT_DATA, &IndirectData::new(hash)?)?,
        ];
        Ok(Self { hash: OctetString::new(hash.bytes())?, attributes: attributes.try_into()? })
    }
}

impl NameValue {
    fn new(name: &str, value: &str) -> der::Result<Self> {
        /// `CRYPTCAT_ATTR_AUTHENTICATED | CRYPTCAT_ATTR_DATAASCII | CRYPTCAT_ATTR_NAMEASCII`
        const FLAGS: u32 = 0x1001_0001;

        let value: Vec<_> = value.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect();
        Ok(Self {
            name: BmpString::from_utf8(name)?,
            flags: FLAGS,
            value: OctetString::new(value)?,
        })
    }
}
