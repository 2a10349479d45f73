//! Authenticode's profile of PKCS #7 signed data, which images and catalogs share.

use cms::{
    cert::CertificateChoices,
    content_info::{CmsVersion, ContentInfo},
    signed_data::{
        CertificateSet, EncapsulatedContentInfo, SignedData, SignerIdentifier, SignerInfo,
        SignerInfos,
    },
};
use der::{
    Any, Decode, Encode, Sequence, Tag,
    asn1::{ObjectIdentifier as Oid, OctetString},
    oid::db::{
        rfc5911::{ID_CONTENT_TYPE, ID_MESSAGE_DIGEST, ID_SIGNED_DATA},
        rfc5912::{ID_SHA_256, RSA_ENCRYPTION},
    },
};
use rsa::sha2::{Digest, Sha256};
use x509_cert::{attr::Attribute, spki::AlgorithmIdentifierOwned};

use crate::{Certificate, Signer, error::Fault};

pub const SPC_INDIRECT_DATA: Oid = Oid::new_unwrap("1.3.6.1.4.1.311.2.1.4");
const SPC_STATEMENT_TYPE: Oid = Oid::new_unwrap("1.3.6.1.4.1.311.2.1.11");
const SPC_SP_OPUS_INFO: Oid = Oid::new_unwrap("1.3.6.1.4.1.311.2.1.12");
const SPC_PE_IMAGE_DATA: Oid = Oid::new_unwrap("1.3.6.1.4.1.311.2.1.15");
const SPC_INDIVIDUAL_SP_KEY_PURPOSE: Oid = Oid::new_unwrap("1.3.6.1.4.1.311.2.1.21");
const SPC_CAB_DATA: Oid = Oid::new_unwrap("1.3.6.1.4.1.311.2.1.25");

/// The SHA-256 hash of a file.
#[derive(Clone, Copy)]
pub enum Hash {
    /// Of an image, without the parts that signing changes.
    Image([u8; 32]),
    /// Of every byte.
    Flat([u8; 32]),
}

impl Hash {
    pub fn flat(bytes: &[u8]) -> Self {
        Self::Flat(Sha256::digest(bytes).into())
    }

    pub fn bytes(&self) -> &[u8] {
        let (Self::Image(bytes) | Self::Flat(bytes)) = self;
        bytes
    }
}

/// `SpcIndirectDataContent`: a statement of a file's hash.
#[derive(Sequence)]
pub struct IndirectData {
    kind: Typed,
    hash: DigestInfo,
}

#[derive(Sequence)]
struct Typed {
    kind: Oid,
    value: Any,
}

#[derive(Sequence)]
struct DigestInfo {
    algorithm: AlgorithmIdentifierOwned,
    digest: OctetString,
}

impl IndirectData {
    pub fn new(hash: Hash) -> der::Result<Self> {
        // An SpcLink to a file with no name, and an SpcPeImageData with no flags and that link.
        const LINK: &[u8] = &[0xa2, 2, 0x80, 0];
        const IMAGE: &[u8] = &[0x30, 9, 0x03, 1, 0, 0xa0, 4, 0xa2, 2, 0x80, 0];

        let (kind, value) = match hash {
            Hash::Image(_) => (SPC_PE_IMAGE_DATA, IMAGE),
            Hash::Flat(_) => (SPC_CAB_DATA, LINK),
        };
        let digest = OctetString::new(hash.bytes())?;
        Ok(Self {
            kind: Typed { kind, value: Any::from_der(value)? },
            hash: DigestInfo { algorithm: algorithm(ID_SHA_256), digest },
        })
    }

    pub fn states(&self, hash: Hash) -> bool {
        self.hash.digest.as_bytes() == hash.bytes()
    }
}

pub fn algorithm(oid: Oid) -> AlgorithmIdentifierOwned {
    AlgorithmIdentifierOwned { oid, parameters: Some(Any::null()) }
}

pub fn attribute(oid: Oid, value: &impl Encode) -> der::Result<Attribute> {
    Ok(Attribute { oid, values: [Any::from_der(&value.to_der()?)?].try_into()? })
}

/// The signed attributes that tie a signature to its content.
fn binding(kind: Oid, content: &Any) -> der::Result<[Attribute; 2]> {
    let digest = OctetString::new(Hash::flat(content.value()).bytes())?;
    Ok([attribute(ID_CONTENT_TYPE, &kind)?, attribute(ID_MESSAGE_DIGEST, &digest)?])
}

pub fn sign(kind: Oid, content: &impl Encode, signer: &Signer) -> Result<Vec<u8>, Fault> {
    let content = Any::from_der(&content.to_der()?)?;
    let mut attributes = Vec::from(binding(kind, &content)?);
    attributes.push(attribute(SPC_STATEMENT_TYPE, &[SPC_INDIVIDUAL_SP_KEY_PURPOSE])?);
    attributes.push(attribute(SPC_SP_OPUS_INFO, &Any::new(Tag::Sequence, [])?)?);
    let attributes: x509_cert::attr::Attributes = attributes.try_into()?;
    let info = SignerInfo {
        version: CmsVersion::V1,
        sid: SignerIdentifier::IssuerAndSerialNumber(signer.certificate().reference()),
        digest_alg: algorithm(ID_SHA_256),
        signature: OctetString::new(signer.sign(&attributes.to_der()?)?)?,
        signed_attrs: Some(attributes),
        signature_algorithm: algorithm(RSA_ENCRYPTION),
        unsigned_attrs: None,
    };
    let chain = signer.issuers.iter().chain([&signer.certificate().x509]).cloned();
    let chain: Vec<_> = chain.map(CertificateChoices::Certificate).collect();
    Ok(encode(&SignedData {
        version: CmsVersion::V1,
        digest_algorithms: [algorithm(ID_SHA_256)].try_into()?,
        encap_content_info: EncapsulatedContentInfo {
            econtent_type: kind,
            econtent: Some(content),
        },
        certificates: Some(CertificateSet(chain.try_into()?)),
        crls: None,
        signer_infos: SignerInfos([info].try_into()?),
    })?)
}

fn encode(signed: &SignedData) -> der::Result<Vec<u8>> {
    ContentInfo { content_type: ID_SIGNED_DATA, content: Any::encode_from(signed)? }.to_der()
}

/// Returns the content, if it is of `kind` and `trusted` itself has signed it.
///
/// The fields that the signature does not cover must have the one value that Authenticode allows,
/// so that no byte can change unnoticed. Issuers' certificates and timestamps are not looked at.
pub fn verify(bytes: &[u8], kind: Oid, trusted: &Certificate) -> Result<Any, Fault> {
    let signed = ContentInfo::from_der(bytes).and_then(|info| info.content.decode_as());
    let signed: SignedData = signed
        .ok()
        .filter(|signed| encode(signed).is_ok_and(|encoded| encoded == bytes))
        .ok_or("its signature is damaged: it is not PKCS #7 signed data in DER form")?;
    let [info] = signed.signer_infos.0.as_slice() else {
        return Err("it does not have exactly one signature".into());
    };
    let own = CertificateChoices::Certificate(trusted.x509.clone());
    if info.sid != SignerIdentifier::IssuerAndSerialNumber(trusted.reference())
        || !signed.certificates.iter().any(|set| set.0.as_slice().contains(&own))
    {
        let subject = trusted.subject();
        return Err(format!("its signature is not by the trusted certificate ({subject})").into());
    }
    let expected_form = [signed.version, info.version] == [CmsVersion::V1; 2]
        && signed.digest_algorithms.as_slice() == [algorithm(ID_SHA_256)]
        && info.digest_alg == algorithm(ID_SHA_256)
        && info.signature_algorithm == algorithm(RSA_ENCRYPTION)
        && signed.encap_content_info.econtent_type == kind;
    let (true, Some(content), Some(attributes)) =
        (expected_form, signed.encap_content_info.econtent, &info.signed_attrs)
    else {
        return Err("its signature is not Authenticode with SHA-256 and RSA".into());
    };
    if !binding(kind, &content)?.iter().all(|bound| attributes.as_slice().contains(bound))
        || !trusted.has_signed(&attributes.to_der()?, info.signature.as_bytes())
    {
        return Err("its signature does not match: it has changed since it was signed".into());
    }
    Ok(content)
}
