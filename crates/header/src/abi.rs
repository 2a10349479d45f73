//! The part of the `ibbus` crate that C sees, in the plain Rust that cbindgen reads.

use std::{fs, path::Path};

use anyhow::{Context, Result, bail};
use quote::{ToTokens, quote};
use syn::{
    Attribute, Expr, Ident, ImplItem, Item, ItemMacro, ItemStruct, LitStr, Token, Type, Visibility,
    braced, parenthesized, parse::ParseStream, parse_quote,
};

/// The WDK declares these.
const WINDOWS_TYPES: [&str; 2] = ["Guid", "InterfaceHeader"];

/// What is only between ribs' own drivers.
const PRIVATE: &str = "verbs/bypass.rs";

#[derive(Default)]
pub struct Abi {
    /// Every structure and enumeration; an enumeration is a transparent structure with constants.
    pub types: Vec<ItemStruct>,
    /// Aliases and constants.
    pub others: Vec<Item>,
    /// The name, comment and value of each GUID.
    pub guids: Vec<(Ident, String, Expr)>,
}

impl Abi {
    pub fn read(source: &Path) -> Result<Self> {
        let mut abi = Self::default();
        abi.add_all(source)?;
        Ok(abi)
    }

    pub fn to_rust(&self) -> String {
        let (types, others) = (&self.types, &self.others);
        quote!(#(#types)* #(#others)*).to_string()
    }

    fn add_all(&mut self, path: &Path) -> Result<()> {
        if path.ends_with(PRIVATE) {
            return Ok(());
        }
        if path.is_dir() {
            let paths = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
            let mut paths = paths.collect::<Result<Vec<_>>>()?;
            paths.sort();
            return paths.iter().try_for_each(|path| self.add_all(path));
        }
        let mut add = || {
            let file = syn::parse_file(&fs::read_to_string(path)?)?;
            file.items.into_iter().try_for_each(|item| self.add(item))
        };
        add().with_context(|| path.display().to_string())
    }

    fn add(&mut self, item: Item) -> Result<()> {
        match item {
            Item::Struct(mut item) if is_for_c(&item) => {
                for field in item.fields.iter_mut().filter(|field| is_function(&field.ty)) {
                    let irql = irql(&item.ident, &comment(&field.attrs))?;
                    let line = format!(" IRQL: {irql}");
                    field.attrs.push(parse_quote!(#[doc = #line]));
                }
                self.types.push(item);
            }
            Item::Type(ref alias) if alias.ident != "Result" => self.others.push(item),
            Item::Const(item) if text(&item.ty) == "Guid" => {
                self.guids.push((item.ident, comment(&item.attrs), *item.expr));
            }
            Item::Const(ref constant) if is_public(&constant.vis) => self.others.push(item),
            Item::Impl(block) => {
                let table = &block.self_ty;
                for item in &block.items {
                    if let ImplItem::Const(constant) = item
                        && constant.ident == "VERSION"
                    {
                        let value = &constant.expr;
                        self.others.push(parse_quote! {
                            impl #table {
                                #[doc = " The version that this header declares."]
                                pub const VERSION: u16 = #value;
                            }
                        });
                    }
                }
            }
            Item::Macro(item) => self.add_macro(&item)?,
            _ => {}
        }
        Ok(())
    }

    fn add_macro(&mut self, item: &ItemMacro) -> Result<()> {
        let parser = match text(&item.mac.path.segments.last()).as_str() {
            "open_enum" | "flags" => open_enum,
            "statuses" => statuses,
            _ => return Ok(()),
        };
        let Enumeration { attrs, name, repr, values } = item.mac.parse_body_with(parser)?;
        let attrs = attrs.iter().filter(|attr| attr.path().is_ident("doc"));
        self.types.push(parse_quote!(#(#attrs)* #[repr(transparent)] pub struct #name(pub #repr);));
        let values = values.iter().map(
            |(attrs, variant, value)| quote!(#(#attrs)* pub const #variant: #name = #name(#value);),
        );
        self.others.push(parse_quote!(impl #name { #(#values)* }));
        Ok(())
    }
}

pub fn is_public(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_))
}

pub fn text(tokens: &impl ToTokens) -> String {
    tokens.to_token_stream().to_string()
}

/// A transparent wrapper with a private field is Rust's own.
fn is_for_c(item: &ItemStruct) -> bool {
    let has = |repr| item.attrs.iter().any(|attr| text(&attr.meta).replace(' ', "") == repr);
    let is_open = item.fields.iter().all(|field| is_public(&field.vis));
    (has("repr(C)") || has("repr(transparent)") && is_open)
        && !WINDOWS_TYPES.iter().any(|name| item.ident == name)
}

fn is_function(kind: &Type) -> bool {
    text(kind).contains("extern") || text(kind) == "Destroy"
}

fn comment(attrs: &[Attribute]) -> String {
    let docs = attrs.iter().filter(|attr| attr.path().is_ident("doc"));
    let lines = docs.filter_map(|attr| attr.meta.require_name_value().ok());
    let lines = lines.filter_map(|line| syn::parse2::<LitStr>(line.value.to_token_stream()).ok());
    lines.map(|line| line.value()).collect::<String>().trim().into()
}

/// What a function's own comment says, or else the comment of its table.
fn irql(table: &Ident, comment: &str) -> Result<&'static str> {
    const PASSIVE: &str = "PASSIVE_LEVEL";
    const UP_TO_DISPATCH: &str = "<= DISPATCH_LEVEL";
    const DISPATCH: &str = "DISPATCH_LEVEL";
    let said = [
        ("DISPATCH_LEVEL only", DISPATCH),
        ("*Data path*", UP_TO_DISPATCH),
        ("At most DISPATCH_LEVEL", UP_TO_DISPATCH),
        ("PASSIVE_LEVEL", PASSIVE),
    ];
    if let Some((_, irql)) = said.into_iter().find(|(words, _)| comment.contains(words)) {
        return Ok(irql);
    }
    Ok(match table.to_string().as_str() {
        "Verbs" => PASSIVE,
        "AlInterface" => UP_TO_DISPATCH,
        "Callback" | "ClientCallbacks" => DISPATCH,
        _ => bail!("a function of {table} does not state its IRQL: {comment}"),
    })
}

struct Enumeration {
    attrs: Vec<Attribute>,
    name: Ident,
    repr: Type,
    values: Vec<(Vec<Attribute>, Ident, Expr)>,
}

/// `Name(u8) { A = 1, }`
fn open_enum(input: ParseStream) -> syn::Result<Enumeration> {
    let (attrs, name) = (Attribute::parse_outer(input)?, input.parse()?);
    let repr;
    parenthesized!(repr in input);
    Ok(Enumeration { attrs, name, repr: repr.parse()?, values: values(input)? })
}

fn values(input: ParseStream) -> syn::Result<Vec<(Vec<Attribute>, Ident, Expr)>> {
    let (body, mut values);
    braced!(body in input);
    values = Vec::new();
    while !body.is_empty() {
        let attrs = Attribute::parse_outer(&body)?;
        let name = body.parse()?;
        body.parse::<Token![=]>()?;
        values.push((attrs, name, body.parse()?));
        body.parse::<Option<Token![,]>>()?;
    }
    Ok(values)
}

/// `A = 1, "text";`
fn statuses(input: ParseStream) -> syn::Result<Enumeration> {
    let mut values = Vec::new();
    while !input.is_empty() {
        let name = input.parse()?;
        input.parse::<Token![=]>()?;
        let value = input.parse()?;
        input.parse::<Token![,]>()?;
        let line = format!(" {}", input.parse::<LitStr>()?.value());
        input.parse::<Token![;]>()?;
        values.push((vec![parse_quote!(#[doc = #line])], name, value));
    }
    let attrs =
        vec![parse_quote!(#[doc = " The outcome of a call across either edge, or of an IOCTL."])];
    Ok(Enumeration { attrs, name: parse_quote!(Status), repr: parse_quote!(u32), values })
}
