
# Sourced by nginx's configure for --add-dynamic-module=DIR, after it has written its own rules.

ngx_built=libngx_evcore.a
ngx_library=libngx_evcore.a
ngx_evcore_cargo="--crate-type staticlib --no-default-features"

. $ngx_evcore_dir/glue/cargo.make

cat << END                                                    >> $NGX_MAKEFILE

$NGX_OBJS/ngx_evcore_module.so:	$NGX_OBJS/$ngx_library $ngx_evcore_dir/glue/module.map
END
