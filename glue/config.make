
# Sourced by nginx's configure after it has written its own rules.

ngx_version=`sed -n -e 's/^#define NGX_EVCORE_VERSION "\(.*\)"/\1/p' $NGX_OBJS/ngx_evcore.h`

# A library fits one nginx build, so each build installs into a directory of its own.  That also
# leaves the old binary of a live upgrade with the old library.

ngx_id=`cat $NGX_AUTO_CONFIG_H src/core/*.h src/event/*.h | sha256sum | cut -c 1-12`

# It goes where the modules do: a prefix such as /etc/nginx may be hidden by a mount.

case $NGX_MODULES_PATH in
    modules) ngx_home=${NGX_PREFIX:-.} ;;
    /*)      ngx_home=$NGX_MODULES_PATH ;;
    *)       ngx_home=${NGX_PREFIX:-.}/$NGX_MODULES_PATH ;;
esac

ngx_home=$ngx_home/evcore/$ngx_version-$ngx_id

case $NGX_SBIN_PATH in
    /*) ngx_sbin=$NGX_SBIN_PATH ;;
    *)  ngx_sbin=${NGX_PREFIX:-.}/$NGX_SBIN_PATH ;;
esac

if [ $NGX_EVCORE_STATIC = YES ]; then
    ngx_type=staticlib
    ngx_built=libngx_evcore.a
    ngx_library=libngx_evcore.a
    ngx_link="\$(EVCORE_LIBRARY) -lpthread -ldl -lm -Wl,--version-script=$ngx_evcore_dir/glue/static.map"

else
    ngx_type=cdylib
    ngx_built=libngx_evcore.so
    ngx_library=libngx_evcore.so.0

    # beside the binary in objs; then where it is installed, wherever the prefix has been moved
    ngx_relative=`realpath -m -s --relative-to=\`dirname $ngx_sbin\` $ngx_home/lib`
    ngx_link="\$(EVCORE_LIBRARY) -Wl,-rpath,'\$\$ORIGIN:\$\$ORIGIN/$ngx_relative'"

    case $ngx_home in
        /*) ngx_link="$ngx_link -Wl,-rpath,$ngx_home/lib" ;;
    esac
fi

cat << END                                                    > $NGX_OBJS/ngx-evcore.pc
prefix=\${pcfiledir}/../..
libdir=\${prefix}/lib
includedir=\${prefix}/include

Name: ngx-evcore
Description: nginx's timers and event loop, for the nginx at $ngx_sbin
Version: $ngx_version
Cflags: -I\${includedir}
Libs: -L\${libdir} -Wl,-rpath,\${libdir} -lngx_evcore
Libs.private: -lpthread -ldl -lm
END

# make expands a prerequisite where it reads it, so the variables go first

cat - $NGX_MAKEFILE << END                                    > $NGX_MAKEFILE.new

EVCORE_LIBRARY = $NGX_OBJS/$ngx_library
EVCORE_LINK =	$ngx_link
EVCORE_HOME =	\$(DESTDIR)$ngx_home
END

mv $NGX_MAKEFILE.new $NGX_MAKEFILE

ngx_evcore_cargo="--crate-type $ngx_type"
. $ngx_evcore_dir/glue/cargo.make

cat << END                                                    >> $NGX_MAKEFILE
	test $ngx_library = $ngx_built || ln -sf $ngx_library $NGX_OBJS/$ngx_built

$NGX_OBJS/ngx_evcore.h $NGX_OBJS/ngx_evcore_host.h:	$NGX_OBJS/%:	$ngx_evcore_dir/include/%
	cp \$< \$@

install:	install_evcore

install_evcore:	\$(EVCORE_LIBRARY)
	install -D -m 644 -t '\$(EVCORE_HOME)/lib' \$(EVCORE_LIBRARY)
	test $ngx_library = $ngx_built || ln -sf $ngx_library '\$(EVCORE_HOME)/lib/$ngx_built'
	install -D -m 644 -t '\$(EVCORE_HOME)/lib/pkgconfig' $NGX_OBJS/ngx-evcore.pc
	install -D -m 644 -t '\$(EVCORE_HOME)/include' $NGX_OBJS/ngx_evcore*.h
	install -D -m 644 -t '\$(EVCORE_HOME)/share' $ngx_evcore_dir/tools/ngx_evcore_gdb.py
	ln -sfn $ngx_version-$ngx_id '\$(EVCORE_HOME)/../current'

.PHONY:	install_evcore
END
