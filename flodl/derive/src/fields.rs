//! The derives that visit every field: `Module` and `Resumable`.

use proc_macro2::{Ident, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Error, Field, Fields, LitStr, Member, Result, Type, parse_quote};

/// A field that is not skipped.
struct Visited {
    key: String,
    member: Member,
    kind: Type,
}

pub fn module(input: DeriveInput) -> Result<TokenStream> {
    let forms = match &input.data {
        Data::Struct(data) => vec![(quote!(Self), &data.fields)],
        Data::Enum(data) => {
            let variants = data.variants.iter().map(|variant| (&variant.ident, &variant.fields));
            variants.map(|(name, fields)| (quote!(Self::#name), fields)).collect()
        }
        Data::Union(_) => return Err(Error::new(input.ident.span(), "a union cannot be a module")),
    };
    let (mut arms, mut all) = (Vec::new(), Vec::new());
    for (path, fields) in forms {
        let (fields, mut patterns, mut visits) = (visited(fields, "module")?, vec![], vec![]);
        for (index, Visited { key, member, kind }) in fields.iter().enumerate() {
            // With the field's span, a type that is no module is reported where it is written.
            let visit = quote_spanned!(kind.span()=> ::flodl::Visitor::field::<#kind>);
            let binding = format_ident!("field_{index}");
            patterns.push(quote!(#member: ref #binding));
            visits.push(quote!(#visit(visitor, #key, #binding);));
        }
        arms.push(quote!(#path { #(#patterns,)* .. } => { #(#visits)* }));
        all.extend(fields);
    }
    let method = quote! {
        fn visit(&self, visitor: &mut ::flodl::Visitor<'_>) {
            match *self { #(#arms)* }
        }
    };
    Ok(implement(input, &quote!(::flodl::Module), &all, &method))
}

pub fn resumable(input: DeriveInput) -> Result<TokenStream> {
    let Data::Struct(data) = &input.data else {
        return Err(Error::new(input.ident.span(), "only a struct can derive `Resumable`"));
    };
    let fields = visited(&data.fields, "resumable")?;
    let visits = fields.iter().map(|Visited { key, member, kind }| {
        let visit = quote_spanned!(kind.span()=> ::flodl::checkpoint::Ledger::field::<#kind>);
        quote!(#visit(ledger, #key, &mut self.#member)?;)
    });
    let method = quote! {
        fn exchange(&mut self, ledger: &mut ::flodl::checkpoint::Ledger) -> ::flodl::Result<()> {
            #(#visits)*
            ::flodl::Result::Ok(())
        }
    };
    Ok(implement(input, &quote!(::flodl::checkpoint::Resumable), &fields, &method))
}

/// Type parameters that the fields mention must have the trait too.
fn implement(
    mut input: DeriveInput,
    name: &TokenStream,
    fields: &[Visited],
    method: &TokenStream,
) -> TokenStream {
    for parameter in input.generics.type_params_mut() {
        if fields.iter().any(|field| mentions(field.kind.to_token_stream(), &parameter.ident)) {
            parameter.bounds.push(parse_quote!(#name));
        }
    }
    let (owner, (generics, arguments, conditions)) =
        (&input.ident, input.generics.split_for_impl());
    quote! {
        #[automatically_derived]
        impl #generics #name for #owner #arguments #conditions { #method }
    }
}

fn visited(fields: &Fields, attribute: &str) -> Result<Vec<Visited>> {
    let mut visited: Vec<Visited> = Vec::new();
    for (field, member) in fields.iter().zip(fields.members()) {
        let Some(key) = key(field, &member, attribute)? else { continue };
        if visited.iter().any(|earlier| earlier.key == key) {
            return Err(Error::new_spanned(field, format!("two fields are named `{key}`")));
        }
        visited.push(Visited { key, member, kind: field.ty.clone() });
    }
    Ok(visited)
}

/// The field's name in keys, or none if it is skipped.
fn key(field: &Field, member: &Member, attribute: &str) -> Result<Option<String>> {
    let mut skipped = false;
    let mut key = match member {
        Member::Named(name) => name.unraw().to_string(),
        Member::Unnamed(position) => position.index.to_string(),
    };
    for settings in field.attrs.iter().filter(|settings| settings.path().is_ident(attribute)) {
        settings.parse_nested_meta(|setting| {
            if setting.path.is_ident("skip") {
                skipped = true;
            } else if setting.path.is_ident("rename") {
                key = setting.value()?.parse::<LitStr>()?.value();
            } else {
                return Err(setting.error("expected `skip` or `rename = \"name\"`"));
            }
            if key.is_empty() { Err(setting.error("a name cannot be empty")) } else { Ok(()) }
        })?;
    }
    Ok((!skipped).then_some(key))
}

fn mentions(tokens: TokenStream, name: &Ident) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => ident == *name,
        TokenTree::Group(group) => mentions(group.stream(), name),
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complaint(input: DeriveInput) -> String {
        module(input).unwrap_err().to_string()
    }

    #[test]
    fn a_misspelt_setting_is_refused() {
        let input = parse_quote!(
            struct Net {
                #[module(skipp)]
                depth: usize,
            }
        );
        assert_eq!(complaint(input), "expected `skip` or `rename = \"name\"`");
    }

    #[test]
    fn two_fields_cannot_share_a_key() {
        let input = parse_quote!(
            struct Net {
                fc: Linear,
                #[module(rename = "fc")]
                head: Linear,
            }
        );
        assert_eq!(complaint(input), "two fields are named `fc`");
    }
}
