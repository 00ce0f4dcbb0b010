# The tests on newer versions than Debian's. nginx stays the system's own, but loads the newer LuaJIT.

NEWEST_VERSIONS := postgresql=18 libpq=18 luajit-openresty
# For root, PostgreSQL runs as `nobody`, who could not reach root's home.
NEWEST ?= $(if $(filter 0,$(shell id -u)),/var/cache/cistern,$(CACHE))/newest

# Only what is linked into `chosen` replaces the system's programs and libraries. libpq needs its own OpenSSL,
# which must win even in a program that has loaded OpenSSL first. LuaJIT gets the system's Lua modules.
$(NEWEST)/chosen: | packages
	micromamba create -y -p '$(NEWEST)' -c conda-forge $(NEWEST_VERSIONS)
	cd '$(NEWEST)' && mkdir -p share/lua lib/lua && rm -rf share/lua/5.1 lib/lua/5.1 && \
		ln -s /usr/share/lua/5.1 share/lua/ && ln -s "$$(pkg-config --variable=INSTALL_CMOD luajit)" lib/lua/5.1
	mkdir '$@' && cd '$@' && \
		ln -s ../bin/luajit ../bin/openssl ../lib/libluajit-5.1.so.2 ../lib/libssl.so.3 ../lib/libcrypto.so.3 .

.PHONY: test-newest
test-newest: | $(NEWEST)/chosen ## run the tests, or the specs in T, on PostgreSQL and libpq 18 and OpenResty's LuaJIT
	@PATH="$(NEWEST)/chosen:$$PATH" LD_LIBRARY_PATH='$(NEWEST)/chosen' PG_BINDIR='$(NEWEST)/bin' \
		PKG_CONFIG_PATH='$(NEWEST)/lib/pkgconfig' LDFLAGS='-Wl,-rpath,$(NEWEST)/lib' \
		$(MAKE) BUILD=$(BUILD)/newest $(if $(T),spec,test)
