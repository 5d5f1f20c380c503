
# Writes the rule that builds $NGX_OBJS/$ngx_library from cargo's $ngx_built, with the options in
# $ngx_evcore_cargo.  Sourced by each "config.make".

cat << END                                                    >> $NGX_MAKEFILE

CARGO ?=	${CARGO:-cargo}
EVCORE_SRCS =	$ngx_evcore_dir/Cargo.toml $ngx_evcore_dir/Cargo.lock $ngx_evcore_dir/build.rs \\
	\$(shell find $ngx_evcore_dir/src -name '*.rs')

$NGX_OBJS/$ngx_library:	\$(CORE_DEPS) \$(EVCORE_SRCS)
	MAKEFLAGS= NGINX_SOURCE_DIR='\$(CURDIR)' NGINX_BUILD_DIR='\$(abspath $NGX_OBJS)' \\
		\$(CARGO) rustc --lib --release --locked $ngx_evcore_cargo \\
		--manifest-path $ngx_evcore_dir/Cargo.toml --target-dir $NGX_OBJS/evcore \\
		--config $ngx_evcore_dir/glue/cargo-config.toml -- -C force-unwind-tables
	install -m 755 $NGX_OBJS/evcore/\$(CARGO_BUILD_TARGET)/release/$ngx_built \$@
END
